"""A trained model: its inputs, a function, parameters and a task."""

import collections
import copy
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fnets._core import (
    copy_to_host,
    describe,
    evaluate_module,
    fill_fields,
    find_kind,
    hide_static,
    is_module,
    is_ragged,
    offer,
    offers,
    show_static,
)
from fnets._engine import Deferred, FixedBuckets, Predictor, Resident, choose_places, count_examples, take
from fnets.data import INPUTS, TASKS, UNNAMED, Columns, Tokenizer, check_texts, read_like, warn_of_overlap
from fnets.inference._display import model_html
from fnets.inference._encoding import encode_examples, listed_examples
from fnets.inference._explanation import Explanation, explain
from fnets.inference._ranking import Ranked, rank
from fnets.inference._scoring import dataset_scores, records_of, refuse_not_finite, scores_of, with_prompt
from fnets.inference._windows import run_in_windows
from fnets.inputs import Ids, Input, Text, Words
from fnets.tasks import (
    ScoredSpan,
    Span,
    Task,
    ThresholdSpec,
    UnreachableGoal,
    has_goal,
    make_task,
    refuse_nan_outputs,
    refuse_probabilities,
    unit_rows,
)


class _HeldWeights(Resident):
    """What a model's function takes, and an artifact stores. The arrays become read-only, so no copy can go stale."""

    def __init__(self, params: Any, temperature: float) -> None:
        super().__init__({"params": hide_static(params), "temperature": np.float32(temperature)})
        self._leaves, self._temperature = jax.tree.leaves(params), temperature
        self.artifact: Any = None  # Of these very weights, once there is one.
        for leaf in self._leaves:
            if isinstance(leaf, np.ndarray):
                leaf.flags.writeable = False

    def is_of(self, params: Any, temperature: float) -> bool:
        now, then = jax.tree.leaves(params), self._leaves
        return temperature == self._temperature and len(now) == len(then) and all(map(operator.is_, now, then))


def as_given(names: Iterable[str], encoded: Sequence[Any]) -> Any:
    """What a module gets: its one input, or a dict of several. JAX would sort the keys of a plain dict."""
    return encoded[0] if len(encoded) == 1 else collections.OrderedDict(zip(names, encoded, strict=True))


def fields_for(inputs: Mapping[str, Input], task: Task) -> dict[str, Any]:
    """What is filled into those of a module's fields that are None."""
    sizes = {name: one.size for name, one in inputs.items()}
    vocab_size = sizes if len(sizes) > 1 else next(iter(sizes.values()))
    return {"vocab_size": vocab_size, "classes": task.classes, "per_token": task.per_token}


def module_function(module: Any, task: Task, names: Sequence[str]) -> Callable[..., Any]:
    """From the weights and each encoded input to the scores."""

    def forward(weights: Any, *inputs: Any) -> Any:
        given = as_given(names, inputs)
        outputs = evaluate_module(module, show_static(weights["params"]), given)
        examples = inputs[0].offsets[0].shape[0] - 1 if is_ragged(inputs[0]) else inputs[0].shape[0]
        task.check_outputs(outputs, examples)
        scores = task.finish(outputs, weights["temperature"])
        refuse_nan_outputs(task, outputs, scores, examples)
        return scores

    return forward


def _refusing_probabilities(module: Any, task: Task, names: Sequence[str]) -> Callable[..., Any]:
    """`module_function`, for a module that `fit` has not seen. It costs one more trace."""
    function = module_function(module, task, names)

    def forward(weights: Any, *inputs: Any) -> Any:
        params = show_static(weights["params"])
        refuse_probabilities(task, lambda: evaluate_module(module, params, as_given(names, inputs)))
        return function(weights, *inputs)

    return forward if task.takes_logits else function


def untrained_model(module: Any, inputs: Mapping[str, Input], task: Task, places: Sequence[Any]) -> "Model":
    """A model of a Linen module, without parameters yet. Its copies share their compilations."""
    module = fill_fields(module, **fields_for(inputs, task))
    function = module_function(module, task, list(inputs))
    return Model({}, module, dict(inputs), task, Deferred(lambda: Predictor(function, places, FixedBuckets())))


def features_predictor(module: Any, names: Sequence[str], places: Sequence[Any]) -> Predictor:
    """From the weights and each encoded input to what the head of a module with `features` reads."""

    def forward(weights: Any, *inputs: Any) -> Any:
        return module.apply({"params": weights["params"]}, as_given(names, inputs), method="features")

    return Predictor(forward, places, FixedBuckets())


def _input_for(tokenizer: Tokenizer, task: Task, module: Any) -> Input:
    return offer(task.input, "learn", values=(), tokenizer=tokenizer, module=module)


def _task_named(name: str, labels: Sequence[str]) -> Task:
    kind = find_kind(name, Task, TASKS, "task")
    for key, argument in inspect.signature(kind).parameters.items():
        is_single = argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        if is_single and key != "labels" and argument.default is argument.empty:
            raise TypeError(f"The task {kind.name!r} needs its {key!r}. Give it as task={kind.__name__}({key}=...).")
    return make_task(kind, labels, {})


@dataclasses.dataclass(eq=False, repr=False)
class Model:
    """A trained model, from raw values to answers. `fit`, `load`, `pretrained` and `Model.from_module` make one.

    It can be pickled, and then travels as its artifact.

    Attributes:
        params: the module's parameters, in read-only NumPy arrays. To change one, put another in its place.
        module: the Linen module with its fields filled in. A loaded model has one only if it is built in.
        inputs: for each input by name, how its raw values are encoded.
        task_spec: the `fnets.tasks.Task`, whose name is `task`.
        history: a dict for each epoch, with `loss`, `seconds`, the task's scores such as `accuracy`, and any `valid_`
            scores.
        best_epoch: the epoch, from 1, that validation chose. None if the weights are simply those of the last.
        settings: the options of `fit` as they were resolved.
        temperature: what the logits are divided by, so that the probabilities are calibrated.
        resumed_from: the step of the checkpoint that this run began at, if any.
        columns: the names of the training table's columns, which `evaluate` and the command line prefer.
    """

    params: Any
    module: Any
    inputs: dict[str, Input]
    task_spec: Task
    _predictor: Callable[[], Predictor]
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_epoch: int | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    temperature: float = 1.0
    resumed_from: int | None = None
    columns: Columns = UNNAMED
    _trained_on: np.ndarray | None = None  # Hashes of the training texts. They hold within this process only.

    def __post_init__(self) -> None:
        self._held = _HeldWeights(self.params, self.temperature)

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
            params: its parameters. The model keeps a copy.
            inputs: one of `fnets.inputs`, a tokenizer for texts, or a dict of inputs by name. They must be those that
                training used, since the weights do not record which word each row is for.
            task: one of `fnets.tasks`, or its name with its `labels`, in the order of the module's outputs.
            devices: how many, or a list from `get_places`. By default all, for large requests.
        """
        if isinstance(module, type) or not (is_module(module) or callable(module)):
            raise TypeError(f"from_module takes a Linen module or a function first, but got {describe(module)}.")
        if not isinstance(task, Task):
            task = _task_named(task, labels)
        if isinstance(inputs, Tokenizer):
            inputs = _input_for(inputs, task, module)
        named = dict(inputs) if isinstance(inputs, Mapping) else {getattr(inputs, "default_name", ""): inputs}
        if not named or not all(isinstance(one, Input) for one in named.values()):
            raise TypeError(
                f"inputs must be a tokenizer, an input such as fnets.inputs.Ids(), or a dict of inputs, but got "
                f"{describe(inputs)}."
            )
        if is_module(module):
            if not isinstance(params, Mapping):
                raise TypeError(
                    f"A Linen module's parameters are a dict, but got {describe(params)}. From a state of training, "
                    "pass state.params."
                )
            params = params["params"] if set(params) == {"params"} else params
            module = fill_fields(module, **fields_for(named, task))
        function = _refusing_probabilities(module, task, list(named))
        predictor = Deferred(lambda: Predictor(function, choose_places(devices, platform), FixedBuckets()))
        return cls(copy_to_host(params), module, named, task, predictor)  # type: ignore[arg-type]

    def _with(self, **changes: Any) -> "Model":
        """`dataclasses.replace`, which would build a loaded model's module just to pass it on."""
        return dataclasses.replace(self, module=vars(self)["_module"], **changes)

    @property
    def _weights(self) -> _HeldWeights:
        if not (held := self._held).is_of(self.params, self.temperature):
            held = self._held = _HeldWeights(self.params, self.temperature)
        return held

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer of the first text input, or None."""
        return next(filter(None, (getattr(one, "tokenizer", None) for one in self.inputs.values())), None)

    @property
    def labels(self) -> list[str]:
        """The label names, in the order of the columns of `probabilities`."""
        return list(self.task_spec.labels)

    @property
    def task(self) -> str:
        """The name of its task, such as "classify", "multilabel", "tag" or "embed"."""
        return self.task_spec.name

    def encode(self, texts: Any, *, first: int = 0) -> tuple[Any, ...]:
        """Each input's array or Ragged, on the host. Messages count the examples from `first`.

        A model of several inputs takes a table or a dict of columns, or a list of dicts or of tuples.
        """
        return encode_examples(self.inputs, texts, first)

    def run(self, encoded: tuple[Any, ...]) -> Any:
        """The scores for what `encode` gave, unchecked: an array `[examples, ...]` or a Ragged."""
        run = functools.partial(self._run, self._predictor())
        return self.task_spec.restored(run_in_windows(run, self.inputs, self.task_spec, encoded))

    def _run(self, predictor: Predictor, encoded: tuple[Any, ...]) -> Any:
        if len(encoded) > 1 and any(map(len, encoded)):
            count_examples(dict(zip(self.inputs, encoded, strict=True)))
        if not len(encoded[0]):
            return take(self._run(predictor, probes_of(self)[-1]), np.arange(0))
        return predictor(self._weights, encoded)

    def scores(self, texts: Any, *, first: int = 0) -> Any:
        """`run` of `encode`. It warns of values that the model can only guess at or cuts short, and refuses NaN."""
        return scores_of(self, self.inputs, texts, first)

    def records(self, examples: Any, *, first: int = 0, warn: bool = False) -> list[dict[str, Any]]:
        """For each example the object of `fnets predict --json`: its answer, any probabilities, and marks.

        `input_is_cut` says whether the example was longer than the model reads. `input_is_unknown` is there, and true,
        if the model knows none of its words or too few of its characters, so that the answer is a guess.

        Args:
            first: the number from which messages count the examples.
            warn: also give the warnings of `predict`, which say what the marks say.
        """
        return records_of(self, examples, first, warn)

    def probabilities(self, texts: Iterable[Any]) -> np.ndarray:
        """float32 `[texts, labels]`, with the columns in the order of `labels`."""
        self._expect("probabilities")
        return self.scores(texts)

    def predict(self, texts: Iterable[Any]) -> list[Any]:
        """For each text its label, or a list of them if the model was trained on several labels for a text.

        A model that regresses gives floats, or a list of them for several targets, and one that generates or
        transcribes gives strings. A model of several inputs takes a table or a dict of columns, or a dict or a tuple
        for each example. A model that abstains gives None.

        A tagger gives a tag for each word. It takes lists of words, or raw texts, which it splits as its training words
        were split; `records` has the words beside the tags.
        """
        return self._expect("predict").decode(self.scores(texts))

    def top_k(self, texts: Iterable[Any], k: int) -> list[list[tuple[str, float]]]:
        """For each text, its `k` likeliest labels with their probabilities, the best first."""
        return self._expect("top_k").top_k(self.scores(texts), k)

    @property
    def thresholds(self) -> dict[str, float]:
        """By label, the probability above which it is given, where one was set or fitted."""
        return dict(getattr(self.task_spec, "thresholds", {}))

    def with_threshold(self, threshold: ThresholdSpec, data: Any = None, *, per_label: bool = False) -> "Model":
        """A model with the same weights and other thresholds, which `predict`, `evaluate` and `save` follow.

        They replace any earlier thresholds and least confidence.

        Args:
            threshold: a probability; a goal, which is "f1", "precision=P" or "recall=R"; or a dict of those by label.
                With two labels that exclude each other, a probability is for the second and a goal for the rarer.
                With more, the answer is None where no label passes.
            data: labelled examples that were not trained on, to fit a goal on.
            per_label: fit the goal for each label that has ten or more of those, and not for all labels together.
        """
        task, scores = self._expect("with_threshold"), None
        task._check_threshold(threshold, per_label)
        if has_goal(threshold) != (data is not None):
            remedy = "Give them as data" if data is None else "Give a goal such as 'f1', or leave the data out"
            raise ValueError(f"A goal is fitted on labelled examples, and a probability needs none. {remedy}.")
        if data is not None:
            data = task.conform(read_like(reading_of(self), data))
            warn_of_overlap(self._trained_on, data, "given")
            scores = dataset_scores(self, data)
        try:
            return self._with(task_spec=task._with_threshold(threshold, per_label, scores, data))
        except UnreachableGoal as error:
            error.model = self
            raise

    def with_min_confidence(self, least: float) -> "Model":
        """A model that withholds any label whose probability is not above this, after applying its thresholds.

        The answer is then None or, for several labels to a text, a list without that one.
        """
        return self._with(task_spec=self._expect("with_min_confidence").with_min_confidence(least))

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
        function, before = module_function(self.module, task, list(self.inputs)), self._predictor
        predictor = Deferred(lambda: Predictor(function, before().places, FixedBuckets()))
        return self._with(task_spec=task, _predictor=predictor)

    def n_best(self, texts: Iterable[Any]) -> list[list[tuple[str, float]]]:
        """For each text, the answers that a generating model's search kept, with their scores, the best first."""
        return self._expect("n_best").n_best(self.scores(texts))

    def spans(self, texts: Iterable[Any]) -> list[list[Span]] | list[list[ScoredSpan]]:
        """For each text, a tagger's spans as `(type, start, end, text)`, with the offsets in characters.

        A list of words counts as those words with a space between each two. Spans of frames count frames. The
        model from `with_span_confidence` adds a `confidence` to each.
        """
        task = self._expect("spans")
        check_texts(texts)
        if isinstance(self.inputs.get(Ids.default_name), Ids) or is_ragged(texts):
            raise TypeError("Spans lie in texts, and ids have no characters to count. Call predict, for the tags.")
        texts = listed_examples(self.inputs, texts)
        if task.confidence:
            return task._scored_spans(texts, self.scores(texts))
        return list(map(task.spans, texts, self.predict(texts)))

    def embed(self, texts: Iterable[Any], *, prompt: str | None = None) -> np.ndarray:
        """float32 `[texts, width]`, from a model that embeds or was trained to match.

        An encoder that was fine-tuned to classify or regress single texts gives what its head reads, at a length of 1.

        Args:
            prompt: "query", "document", or the name of another of a pretrained model's prompts, to put before each
                text in place of any default one. A model without prompts takes the first two, and adds nothing.
        """
        inputs = with_prompt(self.inputs, prompt)
        has_head = not self._answers("embed") and len(self.inputs) == 1 and not self.task_spec.per_token
        if has_head and offers(self.module, "features"):
            features = self._run(self._features, encode_examples(inputs, texts, 0))
            refuse_not_finite(features)
            return unit_rows(features)
        self._expect("embed")
        return scores_of(self, inputs, texts, 0)

    @functools.cached_property
    def _features(self) -> Predictor:
        whole = self._predictor()
        return whole.before or features_predictor(self.module, list(self.inputs), whole.places)

    def rank(
        self, query: str, passages: Iterable[str], *, top: int | None = None, label: str | None = None
    ) -> list[Ranked]:
        """The passages as `(index, score, text)`, the best for the query first.

        A model of pairs scores the query with each passage. A model that embeds gives their cosine or, if it is
        pretrained, follows the prompts for queries and documents and the similarity that its files name.

        Args:
            top: keep only so many.
            label: for a model that classifies pairs, the label whose probability is the score.
        """
        return rank(self, query, passages, top, label)

    def explain(self, text: str, *, label: str | None = None) -> Explanation:
        """How much each word of one text speaks for the likeliest label, or for `label`."""
        task = self._expect("explain")
        if len(self.inputs) > 1 or not isinstance(text, str):
            raise TypeError(f"explain takes one text, but got {describe(text)}. Pass a string.")
        return explain(self.scores, task, text, label)

    def _answers(self, method: str) -> bool:
        return method in self.task_spec.methods

    def _expect(self, method: str) -> Any:
        """The task, if it gives the answer to this method."""
        if not self._answers(method):
            instead = " or ".join(self.task_spec.methods[:2])
            raise TypeError(f"This model's task is {self.task!r}, so it has no answer to {method}. Call {instead}.")
        return self.task_spec

    def warm_up(self) -> None:
        """Compile now all that a request can need: up to 4,096 texts and 65,536 tokens, no text longer than 4,096."""
        self._predictor().warm_up(self._weights, probes_of(self)[0])

    def __copy__(self) -> "Model":
        return self._with()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        params, history, settings = copy.deepcopy((self.params, self.history, self.settings), memo)
        return self._with(params=params, history=history, settings=settings)

    def __repr__(self) -> str:
        name = f"{type(self.module).__name__}, " if is_module(self.module) else ""
        return f"Model({name}task={self.task!r}{f', {len(self.labels)} labels' if self.labels else ''})"

    def _repr_html_(self) -> str:
        return model_html(self, names_inputs=bool(reading_of(self).kinds))


def _module_of(model: Any) -> Any:
    return model._module() if isinstance(model._module, Deferred) else model._module


# The field may be given as a `Deferred`. A loaded model predicts without its module, and so without importing Flax.
Model.module = property(_module_of, lambda model, module: setattr(model, "_module", module))


def probes_of(model: Model) -> list[tuple[Any, ...]]:
    """Synthetic encoded batches, the more searching first."""
    found = [one.probes() for one in model.inputs.values()]
    batches = [tuple(own[min(turn, len(own) - 1)] for own in found) for turn in range(max(map(len, found)))]
    return [take(batch, np.arange(min(map(len, batch)))) for batch in batches]


def reading_of(model: Model) -> Columns:
    """How a file is read for this model. For texts and for labels, the cells tell more than a name would."""
    kinds = tuple(one.name for one in model.inputs.values())
    is_plain = len(kinds) == 1 and INPUTS[kinds[0]] in (Text, Words, Ids) and not model.columns.kinds
    text = tuple(model.inputs) if len(kinds) > 1 else model.columns.text
    task = None if model.labels else model.task
    return Columns(text, model.columns.label, () if is_plain else kinds, task, model.task, tuple(model.labels))
