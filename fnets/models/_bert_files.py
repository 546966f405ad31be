"""Translating what Transformers saves for BERT and DistilBERT into an `Encoder`'s fields, tokenizer and parameters."""

import json
import re
import warnings
from typing import Any, NamedTuple

import numpy as np

from fnets._files import PathLike
from fnets._messages import show
from fnets._names import named_leaves, structure
from fnets.data import Tokenizer
from fnets.data._lines import open_lines
from fnets.data._rules import word_piece
from fnets.models._hub import Repository


class _Family(NamedTuple):
    settings: dict[str, str]  # For each field, its key in config.json.
    block: str
    parts: dict[str, str]  # For each layer of a block, its name in the file.
    pooler: str
    pooler_activation: str


_PARTS = ("attention.query", "attention.key", "attention.value", "attention.output", "norm1", "fc1", "fc2", "norm2")
_FIELDS = ("width", "depth", "heads", "hidden", "activation", "dropout")


def _family(settings: str, block: str, parts: str, pooler: str, activation: str) -> _Family:
    keys = dict(zip(_FIELDS, settings.split(), strict=True))
    keys |= {"vocab_size": "vocab_size", "positions": "max_position_embeddings"}
    return _Family(keys, block, dict(zip(_PARTS, parts.split(), strict=True)), pooler, activation)


_FAMILIES = {
    "bert": _family(
        "hidden_size num_hidden_layers num_attention_heads intermediate_size hidden_act hidden_dropout_prob",
        "encoder.layer",
        "attention.self.query attention.self.key attention.self.value attention.output.dense "
        "attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm",
        "pooler.dense",
        "tanh",
    ),
    "distilbert": _family(
        "dim n_layers n_heads hidden_dim activation dropout",
        "transformer.layer",
        "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm ffn.lin1 ffn.lin2 "
        "output_layer_norm",
        "pre_classifier",
        "relu",
    ),
}
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
_SPECIAL = ("cls", "sep", "unk", "pad", "mask")
_NORMALIZING = {
    "do_lower_case": "lowercase",
    "tokenize_chinese_chars": "handle_chinese_chars",
    "strip_accents": "strip_accents",
}
_POOLING = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}


class BertFiles:
    """A pretrained model whose architecture is supported."""

    def __init__(self, source: PathLike) -> None:
        self._files = files = Repository(source)
        self.source, self.name = files.source, files.name
        if not (config := files.json("config.json")):
            raise FileNotFoundError(f"{self.name} has no config.json. Give a model as Transformers saves one.")
        kind = config.get("model_type")
        if not isinstance(kind, str) or kind not in _FAMILIES:
            raise self._unsupported(f"the architecture {show(kind)}")
        if (positions := config.get("position_embedding_type", "absolute")) != "absolute":
            raise self._unsupported(f"positions of the kind {show(positions)}")
        if config.get("is_decoder") or config.get("quantization_config"):
            raise self._unsupported("causal attention" if config.get("is_decoder") else "quantized weights")
        self._config, self._kind, self._family = config, kind, _FAMILIES[kind]

    def _unsupported(self, what: str) -> ValueError:
        return ValueError(
            f"{self.name} has {what}, which fnets does not support. Choose a BERT or DistilBERT encoder, such as "
            "'sentence-transformers/all-MiniLM-L6-v2' or 'distilbert/distilbert-base-uncased'."
        )

    def fields(self) -> dict[str, Any]:
        """The encoder's fields, without those of a head."""
        given = {"hidden_act": "gelu", "activation": "gelu", "hidden_dropout_prob": 0.1, "dropout": 0.1} | self._config
        fields = {field: given.get(key) for field, key in self._family.settings.items()}
        for field, key in self._family.settings.items():
            if field not in ("activation", "dropout") and not (type(fields[field]) is int and fields[field] > 0):
                raise ValueError(f"The config.json of {self.name} needs a whole number above 0 as its '{key}'.")
        if str(fields["activation"]) not in _ACTIVATIONS:
            raise self._unsupported(f"the activation {show(fields['activation'])}")
        tokenizer, names = self.tokenizer(), self._special_tokens()
        if tokenizer.vocab_size > fields["vocab_size"]:
            raise ValueError(
                f"The tokenizer of {self.name} has {tokenizer.vocab_size:,} ids, but its embedding only "
                f"{fields['vocab_size']:,} rows. Put the model's own tokenizer beside it."
            )
        for role in ("cls", "sep"):
            if names[role] not in tokenizer.vocabulary:
                raise ValueError(
                    f"The tokenizer of {self.name} lacks {show(names[role])}. Put the model's own tokenizer beside it."
                )
            fields[f"{role}_id"] = tokenizer.vocabulary.index(names[role])
        return fields | {
            "activation": _ACTIVATIONS[fields["activation"]],
            "epsilon": given.get("layer_norm_eps", 1e-12),
        }

    def _special_tokens(self) -> dict[str, str]:
        given = self._files.json("tokenizer_config.json")
        tokens: dict[str, Any] = {role: given.get(f"{role}_token") or f"[{role.upper()}]" for role in _SPECIAL}
        return {role: token["content"] if isinstance(token, dict) else token for role, token in tokens.items()}

    def tokenizer(self) -> Tokenizer:
        """As in Transformers, tokenizer_config.json has the last word on case and accents."""
        given = self._files.json("tokenizer_config.json")
        if "Japanese" in str(given.get("tokenizer_class")):
            raise self._unsupported("a tokenizer that needs MeCab")
        try:
            definition = self._files.json("tokenizer.json") or self._from_vocabulary()
        except ConnectionError:  # Then it was never fetched, so if the model ran before, it ran on its vocab.txt.
            definition = self._from_vocabulary()
        normalizer = definition.get("normalizer") or {}
        for step in normalizer.get("normalizers", [normalizer]):
            if step.get("type") == "BertNormalizer":
                step |= {ours: given[theirs] for theirs, ours in _NORMALIZING.items() if theirs in given}
        return Tokenizer._parse(json.dumps(definition), f"The tokenizer of {self.name}")

    def _from_vocabulary(self) -> dict[str, Any]:
        if (path := self._files.find("vocab.txt")) is None:
            raise FileNotFoundError(
                f"{self.name} has neither a tokenizer.json nor a vocab.txt. Save the model's tokenizer beside it."
            )
        with open_lines(path) as lines:
            definition = word_piece([line.rstrip("\r\n") for line in lines], lowercase=True)
        model, names = definition["model"], self._special_tokens()
        model["unk_token"] = names["unk"]
        special = {name: model["vocab"][name] for name in names.values() if name in model["vocab"]}
        added = dict(special)
        if len(model["vocab"]) < self._config.get("vocab_size", 0):
            added |= self._files.json("added_tokens.json")
        plain = {"single_word": False, "lstrip": False, "rstrip": False}
        definition["added_tokens"] = [
            {"id": id, "content": token, **plain, "normalized": token not in special, "special": token in special}
            for token, id in sorted(added.items(), key=lambda pair: pair[1])
        ]
        return definition

    def head(self) -> tuple[str, list[str], dict[str, Any]]:
        """The task that the model was saved for, its labels, and the fields that describe its head."""
        config, saved_as = self._config, " ".join(map(str, self._config.get("architectures") or []))
        if "ForSequenceClassification" not in saved_as and "ForTokenClassification" not in saved_as:
            return "embed", [], self._pooling()
        names = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
        labels = [str(names[str(n)]) for n in range(len(names)) if str(n) in names]
        if len(set(labels)) != len(names):
            raise ValueError(f"The id2label of {self.name} must give each number from 0 a name of its own. Correct it.")
        several = config.get("problem_type") == "multi_label_classification"
        if config.get("problem_type") == "regression" or (len(labels) == 1 and not several):
            raise ValueError(
                f"The head of {self.name} gives scores, as a reranker's or a regression's does, and fnets runs only "
                "heads that give labels. To train a new head on its encoder, use Encoder.from_pretrained."
            )
        if "ForTokenClassification" in saved_as:
            return "tag", labels, {"classes": len(labels), "crf": False}
        fields = {"classes": len(labels), "pooling": "first", "pooler": self._family.pooler_activation}
        return "multilabel" if several else "classify", labels, fields

    def _pooling(self) -> dict[str, Any]:
        """What Sentence Transformers would do after the encoder."""
        fields: dict[str, Any] = {}
        try:
            steps = self._files.json("modules.json", list)
        except ConnectionError:
            steps = []
            warnings.warn(
                f"The hub cannot be asked how {self.name} pools its states, so embeddings are their plain mean.",
                stacklevel=4,
            )
        for step in steps:
            kind = str(step.get("type")).rpartition(".")[2]
            if kind == "Pooling":
                given = self._files.json(f"{step.get('path')}/config.json")
                modes = [key[13:] for key, on in given.items() if key.startswith("pooling_mode_") and on]
                mode = str(given.get("pooling_mode") or " and ".join(modes) or "mean")
                if mode not in _POOLING:
                    raise self._unsupported(f"the pooling {show(mode)}")
                fields["pooling"] = _POOLING[mode]
            elif kind == "Normalize":
                fields["normalize"] = True
            elif kind != "Transformer":
                raise self._unsupported(f"a step {show(kind)} after its encoder")
        return fields

    def _their_name(self, ours: str) -> str:
        layer, _, kind = ours.rpartition(".")
        if block := re.fullmatch(r"encoder\.layer(\d+)\.(.+)", layer):
            layer = f"{self._family.block}.{block[1]}.{self._family.parts[block[2]]}"
        others = {
            "encoder.words": "embeddings.word_embeddings",
            "encoder.positions": "embeddings.position_embeddings",
            "encoder.norm": "embeddings.LayerNorm",
            "head.pooler": self._family.pooler,
            "head.fc": "classifier",
        }
        return f"{others.get(layer, layer)}.{'weight' if kind == 'w' else 'bias'}"

    def weights(self, like: Any) -> Any:
        """float32 values for this tree of an `Encoder`'s parameters, or of their shapes."""
        stored = {
            name.removeprefix(f"{self._kind}.").replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
            for name, tensor in self._files.tensors().items()
        }

        def take(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name not in stored:
                raise ValueError(
                    f"The weight '{name}' is missing from {self.name}. Fetch or save the whole model again."
                )
            if stored[name].shape != shape:
                raise ValueError(
                    f"The weight '{name}' of {self.name} has shape {list(stored[name].shape)}, but its configuration "
                    f"calls for {list(shape)}. Take config.json and the weights from one model."
                )
            return stored.pop(name).astype(np.float32, copy=False)

        def value(ours: str, shape: tuple[int, ...]) -> np.ndarray:
            name = self._their_name(ours)
            if not name.startswith("embeddings."):  # PyTorch keeps a matrix as [out, in].
                return np.ascontiguousarray(take(name, shape[::-1]).T)
            if self._kind == "bert" and ours == "encoder.positions.w":  # Every token of a single text has type 0.
                types = (self._config.get("type_vocab_size", 2), shape[1])
                return take(name, shape) + take("embeddings.token_type_embeddings.weight", types)[:1]
            return take(name, shape)

        return structure(like).unflatten([value(name, leaf.shape) for name, leaf in named_leaves(like).items()])
