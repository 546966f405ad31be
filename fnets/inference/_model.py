"""A trained model: its inputs, a function, parameters and a task."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fnets._core import (
    ObjectNet,
    as_net,
    copy_to_host,
    fill_fields,
    holds_its_parameters,
    is_module,
    name_of_net,
)
from fnets._engine import (
    MOST_EXAMPLES_IN_A_REQUEST,
    MOST_TOKENS_IN_A_REQUEST,
    Deferred,
    FixedBuckets,
    Predictor,
    choose_places,
)
from fnets._examples import warn_of_overlap
from fnets.inference._backend import JaxBackend, LanguageBackend, predictor_of_module
from fnets.inference._display import model_html
from fnets.inference._explanation import Explanation, explain
from fnets.inference._forward import (
    features_predictor,
    fields_for,
    module_function,
    module_function_refusing_probabilities,
)
from fnets.inference._scoring import dataset_scores
from fnets.inference._searching import Searcher
from fnets.runtime import (
    UNNAMED,
    Columns,
    HostModel,
    Input,
    LanguageOutput,
    Tokenizer,
    call_by_name,
    describe,
    encode_examples,
    expect_count,
    find_kind,
    probes_of,
    reading_of,
    refuse_not_finite,
    unit_rows,
    with_prompt,
)
from fnets.tasks import (
    TASKS,
    Task,
    ThresholdSpec,
    UnreachableGoal,
    has_goal,
    make_task,
)


def untrained_model(module: Any, inputs: Mapping[str, Input], task: Task, places: Sequence[Any]) -> "Model":
    """A model of a Linen module, without parameters yet. Its copies share their compilations."""
    module = fill_fields(module, **fields_for(inputs, task))
    if isinstance(task, LanguageOutput):
        predictor = Deferred(functools.partial(predictor_of_module, module, task.input, places))
        return Model({}, module, dict(inputs), task, LanguageBackend(predictor, {}))
    function = module_function(module, task, inputs)
    backend = JaxBackend(Deferred(lambda: Predictor(function, places, FixedBuckets())), {})
    return Model({}, module, dict(inputs), task, backend)


def recipe_of(module: Any) -> Any:
    from fnets.recipes import recipe_for  # It imports Flax, which a loaded model does without.

    return recipe_for(module)


def _input_for(tokenizer: Tokenizer, task: Task, module: Any) -> Input:
    limits = recipe_of(module).reading_limits()
    return call_by_name(task.input, "learn", values=(), tokenizer=tokenizer, module=module, limits=limits)


def _task_named(name: str, labels: Sequence[str]) -> Task:
    kind = find_kind(name, Task, TASKS, "task")
    for key, argument in inspect.signature(kind).parameters.items():
        is_single = argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        if is_single and key != "labels" and argument.default is argument.empty:
            raise TypeError(f"The task {kind.name!r} needs its {key!r}. Give it as task={kind.__name__}({key}=...).")
    return make_task(kind, labels, {})


@dataclasses.dataclass(eq=False, repr=False)
class Model(HostModel):
    """A trained model, from raw values to answers. `fit`, `load`, `pretrained` and `Model.from_module` make one.

    It can be pickled, and then travels as its artifact.

    Attributes:
        params: the module's parameters, in read-only NumPy arrays. To change a parameter, replace its array.
        module: the Linen module with its fields filled in. A loaded model has one only if it is built in.
        inputs: for each input by name, how its raw values are encoded.
        task_spec: the `fnets.tasks.Task`, whose name is `task`.
        history: a dict for each epoch, with `loss`, `seconds`, the task's scores such as `accuracy`, and any `valid_`
            scores.
        best_epoch: the epoch, from 1, that validation chose. None if the weights are simply the last epoch's.
        settings: the options of `fit` as they were resolved.
        temperature: what the logits are divided by, so that the probabilities are calibrated.
        resumed_from: the step of the checkpoint that this run began at, if any.
        columns: the names of the training table's columns, which `evaluate` and the command line prefer.
        backend: what runs its program on the devices.
        training_hashes: the hashes by which `evaluate` recognises the training texts. They hold only in this process.
    """

    params: Any
    module: Any
    inputs: dict[str, Input]
    task_spec: Task
    backend: JaxBackend
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_epoch: int | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    temperature: float = 1.0
    resumed_from: int | None = None
    columns: Columns = UNNAMED
    training_hashes: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.backend = self.backend.with_weights(self.params, self.temperature)

    def replace(self, **changes: Any) -> "Model":
        """A model with other values for some attributes. A loaded model's module is not built just to pass it on."""
        return dataclasses.replace(self, **{"module": vars(self)["_module"], **changes})

    @property
    def output(self) -> Task:  # type: ignore[override]
        """The same as `task_spec`."""
        return self.task_spec

    def _with_parts(self, inputs: dict[str, Input], output: Any) -> "Model":
        return self.replace(inputs=inputs, task_spec=output)

    def _run_requests(self, encoded: tuple[Any, ...], requests: np.ndarray) -> Any:
        backend = self.backend
        if isinstance(backend, LanguageBackend):
            return backend.answer(encoded, requests)
        if not len(requests):
            return self._run_on(backend, encoded)
        if backend.searcher is None:
            backend.searcher = Searcher(self.module, self.task_spec, backend.predictor().places)
        return backend.searcher(backend.weights, encoded[0], requests)

    @classmethod
    def from_module(
        cls,
        module: Any,
        params: Any,
        *,
        inputs: Input | Tokenizer | Mapping[str, Input],
        task: Task | str,
        labels: Sequence[str] = (),
        devices: int | list[Any] | None = None,
        platform: str | None = None,
    ) -> "Model":
        """Turn weights from any loop into a model, which predicts from raw values and which `save` takes.

        Args:
            module: a Linen module, which is applied with `train=False` if it takes that, or a function
                `module(params, x)`. It gets the one encoded input, or a dict of several, and returns what the task
                takes, such as logits `[examples, labels]`.
                A net of NNX or Equinox is called with that input, and is also its own `params`.
            params: its parameters. The model keeps a copy.
            inputs: one of `fnets.inputs`, a tokenizer for texts, or a dict of inputs by name. They must be those that
                training used, since the weights do not record which word each row is for.
            task: one of `fnets.tasks`, or its name with its `labels`, in the order of the module's outputs.
            devices: how many, or a list from `get_places`. By default all, for large requests.
        """
        if isinstance(module, type) or not (is_module(module) or callable(module)):
            raise TypeError(f"from_module takes a Linen module or a function first, but got {describe(module)}.")
        if holds_its_parameters(module):
            module = as_net(module)
        if not isinstance(task, Task):
            task = _task_named(task, labels)
        if isinstance(inputs, Tokenizer):
            inputs = _input_for(inputs, task, module)
        if isinstance(inputs, Mapping):
            named = dict(inputs)
        else:
            named = {getattr(inputs, "default_name", ""): inputs}
        if not named or not all(isinstance(one, Input) for one in named.values()):
            raise TypeError(
                f"inputs must be a tokenizer, an input such as fnets.inputs.Ids(), or a dict of inputs, but got "
                f"{describe(inputs)}."
            )
        if is_module(module) and not isinstance(module, ObjectNet):
            if not isinstance(params, Mapping):
                raise TypeError(
                    f"A Linen module's parameters are a dict, but got {describe(params)}. From a state of training, "
                    "pass state.params."
                )
            if set(params) == {"params"}:
                params = params["params"]
            module = fill_fields(module, **fields_for(named, task))
        function = module_function_refusing_probabilities(module, task, named)
        predictor = Deferred(lambda: Predictor(function, choose_places(devices, platform), FixedBuckets()))
        return cls(copy_to_host(params), module, named, task, JaxBackend(predictor, {}))  # type: ignore[arg-type]

    def with_threshold(self, threshold: ThresholdSpec, data: Any = None, *, per_label: bool = False) -> "Model":
        """A model with the same weights and other thresholds, which `predict`, `evaluate` and `save` follow.

        The new thresholds replace any earlier thresholds and minimum confidence.

        Args:
            threshold: a probability; a goal, which is "f1", "precision=P" or "recall=R"; or a dict of those by label.
                With two labels that exclude each other, say which label the threshold is for: `{"spam": 0.3}`. A bare
                probability applies to `model.labels[1]`, and a bare goal to the rarer label. With more labels, the
                answer is None where no label passes.
            data: labelled examples that were not trained on, to fit a goal on.
            per_label: fit the goal for each label that has ten or more examples, and not for all labels together.
        """
        task = self._expect("with_threshold")
        scores = None
        task.check_threshold(threshold, per_label)
        if has_goal(threshold) != (data is not None):
            if data is None:
                remedy = "Give them as data"
            else:
                remedy = "Give a goal such as 'f1', or leave the data out"
            raise ValueError(f"A goal is fitted on labelled examples, and a probability needs none. {remedy}.")
        if data is not None:
            from fnets.data import read_like  # A prediction does without the reader.

            data = task.conform(read_like(reading_of(self), data))
            warn_of_overlap(self.training_hashes, data, "given")
            scores = dataset_scores(self, data)
        try:
            return self.replace(task_spec=task.with_threshold(threshold, per_label, scores, data))
        except UnreachableGoal as error:
            error.model = self
            raise

    def with_min_confidence(self, least: float) -> "Model":
        """A model that withholds any label whose probability is not above `least`, after applying its thresholds.

        The answer is then None or, where a text may have several labels, a list without that label.
        """
        return self.replace(task_spec=self._expect("with_min_confidence").with_min_confidence(least))

    def with_span_confidence(self) -> "Model":
        """A tagger whose `spans` have a `confidence`. It computes more, in a new program, which `save` exports."""
        task = self._expect("with_span_confidence").with_span_confidence()
        if task.options == self.task_spec.options:
            return self
        if self.module is None:
            raise ValueError(
                "This artifact's program gives only tags, and its module is not built in. Load it with module=, or "
                "save model.with_span_confidence() after training."
            )
        function = module_function(self.module, task, self.inputs)
        before = self.backend.predictor
        predictor = Deferred(lambda: Predictor(function, before().places, FixedBuckets()))
        return self.replace(task_spec=task, backend=JaxBackend(predictor, {}))

    def embed(self, texts: Iterable[Any], *, prompt: str | None = None) -> np.ndarray:
        """The texts' embeddings, float32 `[texts, width]`, from a model that embeds or was trained to match.

        An encoder that was fine-tuned to classify or regress single texts gives what its head reads, at a length of 1.

        Args:
            prompt: "query", "document", or the name of another of a pretrained model's prompts, to put before each
                text in place of any default prompt. A model without prompts accepts "query" and "document", and adds
                nothing.
        """
        has_head = "embed" not in self.task_spec.methods and len(self.inputs) == 1 and not self.task_spec.per_token
        if not has_head or recipe_of(self.module).features is None:
            return super().embed(texts, prompt=prompt)
        encoded = encode_examples(with_prompt(self.inputs, prompt), self._values_in(texts), 0)
        features = self._run_on(functools.partial(self._features, self.backend.weights), encoded)
        refuse_not_finite(features)
        return unit_rows(features)

    @functools.cached_property
    def _features(self) -> Predictor:
        whole = self.backend.predictor()
        if whole.before is not None:
            return whole.before
        return features_predictor(recipe_of(self.module).features, self.inputs, whole.places)

    def explain(self, text: str, *, label: str | None = None) -> Explanation:
        """How much each word of one text speaks for the likeliest label, or for `label`."""
        task = self._expect("explain")
        if len(self.inputs) > 1 or not isinstance(text, str):
            raise TypeError(f"explain takes one text, but got {describe(text)}. Pass a string.")
        return explain(self.scores, task, text, label)

    def warm_up(self, examples: int = MOST_EXAMPLES_IN_A_REQUEST, tokens: int = 4096) -> None:
        """Compile every shape that a request of up to this size can need, so that no such request has to wait.

        `warm_up(1, tokens=28)` is quick, and serves single short texts. A request of over 65,536 tokens in all counts
        as bulk work, whose shape follows its data and cannot be compiled ahead. A language model compiles for
        writing with its own beam and `max_tokens`.

        Args:
            examples: the most examples in a request, up to 4,096.
            tokens: the most tokens in one text or series, without any special tokens that the model adds.
        """
        for name, size, most in (
            ("examples", examples, MOST_EXAMPLES_IN_A_REQUEST),
            ("tokens", tokens, MOST_TOKENS_IN_A_REQUEST),
        ):
            if expect_count(size, "warm_up", f"'{name}'") > most:
                raise ValueError(f"warm_up: a request has up to {most:,} {name}, but got {size:,}. Split larger ones.")
        self.backend.warm_up(self.task_spec, probes_of(self.inputs)[0], examples, tokens)

    def __copy__(self) -> "Model":
        return self.replace()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        params, history, settings = copy.deepcopy((self.params, self.history, self.settings), memo)
        return self.replace(params=params, history=history, settings=settings)

    def __repr__(self) -> str:
        facts = [f"task={self.task!r}"]
        if is_module(self.module):
            facts.insert(0, name_of_net(self.module))
        if self.labels:
            facts.append(f"{len(self.labels)} labels")
        return f"Model({', '.join(facts)})"

    def _repr_html_(self) -> str:
        return model_html(self, names_inputs=bool(reading_of(self).kinds))


def _module_of(model: Any) -> Any:
    if isinstance(model._module, Deferred):
        return model._module()
    return model._module


def _set_module(self: Any, module: Any) -> None:
    self._module = module


# The field may be given as a `Deferred`. A loaded model predicts without its module, and so without importing Flax.
Model.module = property(_module_of, _set_module)


def _backend_of(model: Any) -> JaxBackend:
    model._backend = model._backend.with_weights(model.params, model.temperature)
    return model._backend


def _set_backend(self: Any, backend: JaxBackend) -> None:
    self._backend = backend


# The user may put other parameters into the model at any time.
Model.backend = property(_backend_of, _set_backend)  # type: ignore[assignment]
