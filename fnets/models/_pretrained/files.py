"""Translating what Transformers saves into an `Encoder`'s fields and parameters."""

import re
from typing import Any

from fnets._core import named_leaves, structure
from fnets.models._pretrained.dense_steps import DenseSteps, has_dense_step
from fnets.models._pretrained.families import known_families
from fnets.models._pretrained.hub import Repository
from fnets.models._pretrained.names import ACTIVATION_BY_NAME, SEVERAL_LABELS
from fnets.models._pretrained.notes import read_notes
from fnets.models._pretrained.sentence_transformers import (
    ModelType,
    SentenceSettings,
    encoder_folder,
    is_cross_encoder,
    published_pooling,
)
from fnets.models._pretrained.tensors import Tensors
from fnets.models._pretrained.tokenizer import TokenizerFiles, WordHead
from fnets.models._pretrained.weights import read_weight
from fnets.runtime import NumberOutput, PathLike, show

_SIGMOID = {"Identity": False, "Sigmoid": True}  # By the class that follows a cross-encoder's score.


def _label_names(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(config.get("num_labels", 2))}


def _named_activation(config: dict[str, Any]) -> str | None:
    """The class that follows the head, where an older Sentence Transformers saved the model as a cross-encoder."""
    newer = (config.get("sentence_transformers") or {}).get("activation_fn")
    return newer or config.get("sbert_ce_default_activation_function")


def _looks_like_pairs(config: dict[str, Any]) -> bool:
    """Whether a head for texts was trained on pairs, as far as its config.json tells."""
    if _named_activation(config) is not None:
        return True
    if config.get("problem_type") in ("regression", SEVERAL_LABELS):
        return False
    labels = [str(name).lower() for name in _label_names(config).values()]
    return len(labels) == 1 or "entailment" in labels


class ModelFiles:
    """A pretrained model whose architecture is supported.

    Args:
        whole: it is to run as it was published. Otherwise only its encoder is wanted, for a new head.
        for_words: that new head tags words.
    """

    def __init__(
        self, source: PathLike, revision: str | None = None, *, whole: bool = False, for_words: bool = False
    ) -> None:
        root = Repository(source, revision)
        files = root.inside(encoder_folder(root))
        self._root = root
        self._files = files
        self.source = files.source
        self.name = files.name
        self.commit = files.commit
        self._is_whole = whole
        config = files.config()
        head = re.search(r"For(Sequence|Token)Classification", str(config.get("architectures")))
        self._published_head = None if head is None else head[1]
        self.notes = read_notes(config, files)
        self._dense_steps = None
        if self.notes is not None and head is None and has_dense_step(root):
            self._dense_steps = DenseSteps(root)
            if self.notes.outputs:
                self._published_head = "Sequence"
        self._head = self._published_head if whole else None
        if whole and head is None:
            self._refuse_other_heads(config)
        self._model_type = self._sentence_model_type(config)
        self.sentence = SentenceSettings(root, self._model_type, has_dense_steps=self.has_dense_steps)
        config |= self.sentence.config_overrides
        kind = config.get("model_type")
        if not isinstance(kind, str) or kind not in known_families():
            raise files.unsupported(f"the architecture {show(kind)}")
        self._config = config
        self._family = known_families()[kind]
        self._refuse_other_settings(config)
        files.check_sizes(config, self._family.sizes.values())
        words: WordHead | None = None
        if self._head == "Token":
            words = "published"
        elif for_words:
            words = "new"
        prompt_ids = () if self.notes is None else self.notes.prompt_ids
        self.tokens = TokenizerFiles(files, config, self._family.special_tokens, self.sentence, words, prompt_ids)

    @property
    def has_dense_steps(self) -> bool:
        """Whether `to_transformers` wrote the model's head as steps of Sentence Transformers."""
        return self._dense_steps is not None

    def _refuse_other_heads(self, config: dict[str, Any]) -> None:
        """A model that was tuned for a head is no embedder, unless Sentence Transformers has since made it one."""
        head = re.search(r"\w+For(?!MaskedLM|PreTraining)[A-Z]\w*", str(config.get("architectures")))
        if head is not None and not self._root.json("modules.json"):
            raise ValueError(
                f"{self.name} is a {head[0]}, whose head fnets cannot run. It runs heads that classify, score or tag. "
                "To train a new head on this model's encoder, use Encoder.from_pretrained."
            )

    def _refuse_other_settings(self, config: dict[str, Any]) -> None:
        files = self._files
        positions = config.get("position_embedding_type", "absolute")
        if positions != "absolute" and "encoder.positions" in self._family.layers:
            raise files.unsupported(f"positions of the kind {show(positions)}")
        if config.get("is_decoder") or config.get("is_causal"):
            raise files.unsupported("causal attention")
        if config.get("quantization_config"):
            raise files.unsupported("quantized weights")
        for key in ("auto_map", "transformers_weights"):  # Code of its own, and weights in another file.
            if self._is_whole and config.get(key):
                raise files.cannot_apply(f"the setting '{key}'", "config.json")

    def _sentence_model_type(self, config: dict[str, Any]) -> ModelType | None:
        """What Sentence Transformers would run the model as, with the settings in its own files."""
        if not self._is_whole or self._head == "Token":
            return None
        if self._head is None:
            return "SentenceTransformer"
        if self.has_dense_steps and not is_cross_encoder(self._root):
            return "SentenceTransformer"
        if not _looks_like_pairs(config) and self._root.is_out_of_reach("modules.json"):
            return None  # A classifier that Transformers put in the cache, and that needs no more files.
        if is_cross_encoder(self._root):
            return "CrossEncoder"
        return None

    def _activation(self, name: object) -> str:
        if str(name) not in ACTIVATION_BY_NAME:
            raise self._files.unsupported(f"the activation {show(name)}")
        return ACTIVATION_BY_NAME[str(name)]

    def fields(self) -> dict[str, Any]:
        """The encoder's fields, without those of a head."""
        try:
            fields = self._family.encoder_fields(self._config)
        except NotImplementedError as error:
            raise self._files.unsupported(str(error)) from None
        fields["model_type"] = self._config["model_type"]
        fields["activation"] = self._activation(fields.get("activation", "gelu"))
        self._files.check_vocabulary(self.tokens.tokenizer.vocab_size, fields["vocab_size"])
        return fields | {"cls_id": self.tokens.id_of("cls"), "sep_id": self.tokens.id_of("sep")}

    def pair_fields(self) -> dict[str, Any]:
        """The fields with which the encoder reads pairs."""
        separators, is_typed = self.tokens.published_pair() if self._is_whole else self.tokens.pair()
        has_types = self._family.token_types is not None and self._config.get("type_vocab_size", 2) > 1
        return {"separators": separators, "token_types": is_typed and has_types}

    def pooling(self) -> str:
        """The pooling that an embedding model's Sentence Transformers files name."""
        return published_pooling(self._root)

    @property
    def has_text_head(self) -> bool:
        return self._head not in (None, "Token")

    def published_task(self) -> str | None:
        """The task of the model's head, as far as its config.json tells. None if it has no head that fnets runs."""
        if self._published_head is None:
            return None
        if self._published_head == "Token":
            return "tag"
        if self.notes is not None:
            return self.notes.task
        if self._config.get("problem_type") == SEVERAL_LABELS:
            return "multilabel"
        if self._gives_numbers():
            return "regress"
        return "classify"

    def _gives_numbers(self) -> bool:
        if self.notes is not None:
            return self.notes.task == NumberOutput.name
        problem = self._config.get("problem_type")
        return problem == "regression" or (problem != SEVERAL_LABELS and len(self.published_labels()) == 1)

    def published_labels(self) -> list[str]:
        """The name of each of the head's outputs."""
        names = _label_names(self._config)
        labels = [str(names[str(n)]) for n in range(len(names)) if str(n) in names]
        if len(set(labels)) != len(names):
            raise ValueError(f"The id2label of {self.name} must give each number from 0 a name of its own. Correct it.")
        return labels

    def score_is_a_logit(self) -> bool:
        """Whether the head gives one score that was trained to go through a sigmoid, as a reranker's is."""
        is_regression = self._config.get("problem_type") == "regression"
        if self.notes is not None and self.notes.task_options.get("gives_logits"):
            is_regression = False
        return self.has_text_head and len(self.published_labels()) == 1 and not is_regression

    def head(self) -> tuple[str, list[str], dict[str, Any]]:
        """The task that the model was saved for, the names of its outputs, and the fields that describe its head."""
        if self._dense_steps is not None:
            return self._head_of_dense_steps(self._dense_steps)
        if self._head is None:
            return "embed", [], self.sentence.fields()
        task = str(self.published_task())
        labels = self.published_labels()
        fields = self._family.head_fields(self._config, for_words=self._head == "Token")
        fields["classes"] = len(labels)
        pooler = fields.get("pooler")
        if pooler:
            pooler = self._activation(pooler)
        fields["pooler"] = pooler
        if self._head == "Token":
            return task, labels, fields | {"crf": False}
        ends_in_sigmoid = self._ends_in_sigmoid(len(labels))
        if self._gives_numbers():
            return task, labels, fields | {"sigmoid": ends_in_sigmoid}
        if ends_in_sigmoid:
            return "multilabel", labels, fields
        return task, labels, fields

    def _head_of_dense_steps(self, steps: DenseSteps) -> tuple[str, list[str], dict[str, Any]]:
        assert self.notes is not None
        fields = {"pooling": self.sentence.fields()["pooling"], **steps.fields()}
        if self._head is None:
            return self.notes.task, [], fields
        labels = self.published_labels()
        if self._model_type == "CrossEncoder":
            ends_in_sigmoid = self._ends_in_sigmoid(len(labels))
        else:
            ends_in_sigmoid = steps.ends_in_sigmoid
        return self.notes.task, labels, fields | {"sigmoid": self._gives_numbers() and ends_in_sigmoid}

    def _ends_in_sigmoid(self, outputs: int) -> bool:
        """Where no activation is named, both libraries put a sigmoid on a single score, unless it is a regression's."""
        name = self.sentence.activation or _named_activation(self._config)
        if name is None:
            is_regression = self._config.get("problem_type") == "regression" and self._model_type is None
            return outputs == 1 and not is_regression
        kind = str(name).rpartition(".")[2]
        if kind not in _SIGMOID or not name.startswith("torch."):
            if self.sentence.activation:
                file = "config_sentence_transformers.json"
            else:
                file = "config.json"
            raise self._files.cannot_apply(f"the activation {show(name, 80)} after its score", file)
        return _SIGMOID[kind]

    def takes_pairs(self) -> bool:
        """Whether the head was trained on pairs, as far as its files tell."""
        if self.notes is not None:
            return self.has_text_head and self.notes.pairs
        return self.has_text_head and (self._model_type == "CrossEncoder" or _looks_like_pairs(self._config))

    def weights(self, like: Any) -> Any:
        """float32 values for this tree of an `Encoder`'s parameters, or of their shapes."""
        stored = Tensors(self._files.weight_files(), self.name, self._family.prefix)
        for_words = self._head == "Token"
        arrays = []
        for name, x in named_leaves(like).items():
            if self._dense_steps is not None and name.startswith("head."):
                arrays.append(self._dense_steps.weight(name, x.shape))
            else:
                arrays.append(read_weight(stored, self._family, self._config, name, x.shape, for_words=for_words))
        return structure(like).unflatten(arrays)
