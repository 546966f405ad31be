"""How an `Encoder` gets its tokenizer, its weights and its head."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnets._core import jit_quickly
from fnets._examples import Dataset
from fnets.models import Encoder, ModelFiles, transformers_head_fields
from fnets.recipes._base import Adapters, Recipe
from fnets.recipes._encoder.defaults import default_options, has_pairs, has_small_classes
from fnets.recipes._encoder.linear_probe import linear_probe
from fnets.recipes._encoder.published_head import HeadMatch, Layer, in_order_of_labels, match_head, on_scale_of_targets
from fnets.recipes._examples import EncodedExamples, Features
from fnets.recipes._sources import revision_to_read
from fnets.runtime import Tokenizer, allowed_moves, show
from fnets.tasks import Classify, Regress, Tag, Task

_EXAMPLES_TO_FIT_A_HEAD = 256  # They settle only a sign or a scale.
_RATE_OF_ADAPTERS = 5e-4
_CHOICES = ("pooling", "pooler", "linear_probe")  # The fields by which a user asks for another head.


class EncoderRecipe(Recipe, net=Encoder):
    """The recipe of `Encoder`: the published weights, with the published head if it fits, or else a new head."""

    reads_only_texts = True

    def _files(self, *, whole: bool = False, for_words: bool = False) -> ModelFiles:
        return ModelFiles(self.net.source, revision_to_read(self.net), whole=whole, for_words=for_words)

    def without_head(self) -> Any:
        pooling = self.net.pooling
        if self.net.transformers_head:  # The pooling went with the old head, and this family's head may lack it.
            pooling = transformers_head_fields(self.net, for_words=False)["pooling"]
        return self.net.clone(
            pooling=pooling,
            classes=None,
            pooler=None,
            pooler_norm=False,
            sigmoid=False,
            normalize=False,
            truncate_dim=None,
            linear_probe=None,
            published_head=False,
        )

    def adapted(self, data: Dataset, task: Task) -> Any:
        """The net with the fields of the published head if that head is kept, and otherwise of a new head."""
        fields = self._fields_of_published_head(data, task)
        if fields is not None:
            return self.net.clone(**fields, published_head=True)
        if self.net.published_head:
            raise ValueError(
                f"{show(self.net.source, 80)} has no head that fits these examples and the Encoder's other fields. "
                "Pass published_head=False, to train a new head."
            )
        return self.net.clone(**self._fields_of_new_head(data, task), published_head=False)

    def _fields_of_published_head(self, data: Dataset, task: Task) -> dict[str, Any] | None:
        net = self.net
        if net.published_head is False or net.linear_probe or net.source is None:
            return None
        if match_head(self._files(), task) is None:
            return None
        files = self._files(whole=True)
        if net.transformers_head and files.has_dense_steps:
            return None
        is_for_pairs = has_pairs(data)
        if files.takes_pairs() and not is_for_pairs:
            return None
        _, _, head = files.head()
        for name in _CHOICES:
            if name in head and getattr(net, name) not in (None, head[name]):
                return None
        fields = head | {"classes": task.classes, "sigmoid": False, "crf": net.crf}
        reading = files.tokens.reading(net.positions)
        fields["max_length"] = net.max_length or reading["max_length"]
        if net.truncation_side == "right":
            fields["truncation_side"] = reading["truncation_side"]
        fields["prompt_ids"] = net.prompt_ids or reading["prompt_ids"]
        prompts = files.sentence.prompts(unused_id=net.vocab_size)
        if prompts is not None and not net.prompt_ids:
            fields["prompt_ids"] = tuple(files.tokens.tokenizer.encode([prompts.text]).to_list()[0])
        if is_for_pairs and net.separators is None:
            fields |= files.pair_fields()
        return fields

    def _fields_of_new_head(self, data: Dataset, task: Task) -> dict[str, Any]:
        net = self.net
        fields: dict[str, Any] = {"pooling": net.pooling or "mean"}
        if has_pairs(data) and net.separators is None:
            fields |= self._files().pair_fields()
        if task.compares and net.head_only:
            raise ValueError(f"The task {task.name!r} has no head, so head_only leaves nothing to train. Leave it out.")
        if task.compares:
            fields["classes"] = net.classes or 0
            fields["pooling"] = net.pooling or self._files().pooling()
        elif net.transformers_head:
            fields |= self._fields_of_transformers_head(task)
        suits_a_probe = not (task.compares or task.per_token or net.pooler or net.transformers_head)
        if net.linear_probe and not suits_a_probe:
            raise ValueError("linear_probe is for one dense layer on whole texts or pairs. Leave it out.")
        if net.linear_probe is None and suits_a_probe and (net.head_only or has_small_classes(data, task)):
            fields["linear_probe"] = True
        return fields

    def _fields_of_transformers_head(self, task: Task) -> dict[str, Any]:
        fields = transformers_head_fields(self.net, for_words=task.per_token)
        for name, value in fields.items():
            given = getattr(self.net, name)
            if given and given != value:
                raise ValueError(
                    f"In Transformers, this encoder's head has {name}={value!r}, but got {name}={given!r} with "
                    "transformers_head=True. Leave one of the two out."
                )
        return fields

    def adapted_task(self, data: Dataset, task: Task) -> Task:
        """A reranker's score stays a logit, if the targets lie between 0 and 1.

        Under the head of Transformers, each word gets its likeliest tag, as it does in that library.
        """
        if self.net.transformers_head and isinstance(task, Tag) and not allowed_moves(task.labels, task.scheme).all():
            task = copy.copy(task)
            task.scheme = "prefixed"
        if self.net.published_head and type(task) is Regress and self._files(whole=True).score_is_a_logit():
            return task.logistic_if_possible(data)
        return task

    def defaults(self, data: Dataset, task: Task) -> dict[str, Any]:
        """About 600 steps of Adam, at a rate that suits the encoder's size."""
        if has_pairs(data) != bool(self.net.separators) and self.net.classes is not None:
            if self.net.separators:
                mismatch = "pairs, but the examples are single texts"
            else:
                mismatch = "single texts, but the examples are pairs"
            raise ValueError(
                f"This model reads {mismatch}. Train a new head on its encoder, with Encoder.from_pretrained."
            )
        if self.net.transformers_head and not task.compares:
            self._check_transformers_head(task)
        return default_options(self.net, data, task)

    def _check_transformers_head(self, task: Task) -> None:
        """A model to start from keeps its own head."""
        wanted = transformers_head_fields(self.net, for_words=task.per_token)
        if self.net.linear_probe or any(getattr(self.net, name) != value for name, value in wanted.items()):
            raise ValueError(
                "start_from goes on with that model's own head, which is not the head of Transformers. Leave out "
                "either start_from or transformers_head."
            )

    def adapters(self) -> Adapters:
        """An adapter on every projection of the blocks. The head is trained whole."""
        if self.net.head_only:
            raise ValueError("head_only leaves the encoder as it is, and lora adapts it. Leave one of the two out.")
        matrices = ("encoder.layer*.attention.*.w", "encoder.layer*.fc?.w")
        return Adapters(matrices, frozen=("encoder.*.w", "encoder.*.b"), learning_rate=_RATE_OF_ADAPTERS)

    def tokenizer(self, data: Dataset | None = None, vocab_size: int | None = None, min_count: int = 1) -> Tokenizer:
        """The pretrained tokenizer. For examples that have a tag for each word, it is set to take words alone."""
        for_words = data is not None and data.label_form == "per word"
        return self._files(whole=bool(self.net.published_head), for_words=for_words).tokens.tokenizer

    def reading_limits(self) -> dict[str, Any]:
        """With these, an input warns of texts that are too long, and cuts them before they are batched."""
        net = self.net
        limits = {"max_length": net.token_limit, "reserved": net.added_tokens(), "cut": net.truncation_side}
        if net.separators:
            limits["paired"] = True
        return limits

    def initialize(self, shapes: Any, examples: EncodedExamples) -> Any:
        """The pretrained weights. A new head is left open, for `fit` to draw."""
        if not self.net.published_head:
            return {**shapes, **self._files().weights({"encoder": shapes["encoder"]})}
        files = self._files(whole=True)
        outputs = len(files.published_labels())
        head = {name: layer for name, layer in shapes["head"].items() if name != "crf"}
        head["fc"] = {
            "w": jax.ShapeDtypeStruct((self.net.width, outputs), np.float32),
            "b": jax.ShapeDtypeStruct((outputs,), np.float32),
        }
        params = files.weights({"encoder": shapes["encoder"], "head": head})
        params["head"]["fc"] = self._match(examples.task).layer(params["head"]["fc"])
        return params | {"head": {**shapes["head"], **params["head"]}}

    def _match(self, task: Task) -> HeadMatch:
        match = match_head(self._files(), task)
        assert match is not None
        return match

    @property
    def features(self) -> Callable[[Any, Any], Any]:
        net = self.net
        return lambda params, ids: net.apply({"params": params}, ids, method="features")

    @property
    def trains_on_features(self) -> bool:
        return bool(self.net.head_only)

    def solve_head(self, params: Any, features: Features, examples: EncodedExamples) -> dict[str, np.ndarray]:
        """With few examples, steps from a random head would spoil the encoder before they had found a good head."""
        layer = {}
        if self.net.published_head:
            layer = self._fitted_published_head(params, features, examples)
        elif self.net.linear_probe:
            layer = linear_probe(features, examples, outputs=params["head"]["fc"]["b"].size)
        return {f"head.fc.{name}": array for name, array in layer.items()}

    def _fitted_published_head(self, params: Any, features: Features, examples: EncodedExamples) -> Layer:
        task = examples.task
        needs_scale = isinstance(task, Regress) and not task.logistic
        if not (needs_scale or self._match(task).needs_order):
            return {}
        rows = np.sort(np.random.default_rng(0).permutation(examples.rows)[:_EXAMPLES_TO_FIT_A_HEAD])
        apply_head = jit_quickly(lambda head, x: self.net.apply({"params": {"head": head}}, x))
        outputs = np.asarray(apply_head(params["head"], features.of_rows(rows)))
        if isinstance(task, Regress):
            return on_scale_of_targets(params["head"]["fc"], outputs, examples.targets[rows], task)
        assert isinstance(task, Classify)
        return in_order_of_labels(params["head"]["fc"], outputs, task.hard_targets(examples.data[rows]))
