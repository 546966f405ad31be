"""Translating what Transformers saves for BERT and DistilBERT into an `Encoder`'s fields, tokenizer and parameters."""

import functools
import json
import re
from typing import Any, NamedTuple

import numpy as np

from fnets._core import PathLike, named_leaves, show, structure
from fnets.data import Tokenizer, open_lines, word_piece
from fnets.models._pretrained.hub import Repository
from fnets.models._pretrained.sentence_transformers import SentenceSettings, encoder_folder


class _Family(NamedTuple):
    sizes: dict[str, str]  # For each field of the Encoder, its key in config.json.
    options: dict[str, str]  # The same for fields that have a default.
    layers: dict[str, str]  # For each layer of the Encoder, its name among the weights. {} is a block's number.
    token_types: str | None  # The weight that tells the texts of a pair apart.
    pooler_activation: str


_BERT = _Family(
    sizes={
        "vocab_size": "vocab_size",
        "positions": "max_position_embeddings",
        "width": "hidden_size",
        "depth": "num_hidden_layers",
        "heads": "num_attention_heads",
        "hidden": "intermediate_size",
    },
    options={"activation": "hidden_act", "dropout": "hidden_dropout_prob", "epsilon": "layer_norm_eps"},
    layers={
        "encoder.words": "embeddings.word_embeddings",
        "encoder.positions": "embeddings.position_embeddings",
        "encoder.norm": "embeddings.LayerNorm",
        "encoder.layer{}.attention.query": "encoder.layer.{}.attention.self.query",
        "encoder.layer{}.attention.key": "encoder.layer.{}.attention.self.key",
        "encoder.layer{}.attention.value": "encoder.layer.{}.attention.self.value",
        "encoder.layer{}.attention.output": "encoder.layer.{}.attention.output.dense",
        "encoder.layer{}.norm1": "encoder.layer.{}.attention.output.LayerNorm",
        "encoder.layer{}.fc1": "encoder.layer.{}.intermediate.dense",
        "encoder.layer{}.fc2": "encoder.layer.{}.output.dense",
        "encoder.layer{}.norm2": "encoder.layer.{}.output.LayerNorm",
        "head.pooler": "pooler.dense",
        "head.fc": "classifier",
    },
    token_types="embeddings.token_type_embeddings.weight",
    pooler_activation="tanh",
)
_DISTILBERT = _Family(
    sizes=_BERT.sizes | {"width": "dim", "depth": "n_layers", "heads": "n_heads", "hidden": "hidden_dim"},
    options={"activation": "activation", "dropout": "dropout"},
    layers={
        "encoder.words": "embeddings.word_embeddings",
        "encoder.positions": "embeddings.position_embeddings",
        "encoder.norm": "embeddings.LayerNorm",
        "encoder.layer{}.attention.query": "transformer.layer.{}.attention.q_lin",
        "encoder.layer{}.attention.key": "transformer.layer.{}.attention.k_lin",
        "encoder.layer{}.attention.value": "transformer.layer.{}.attention.v_lin",
        "encoder.layer{}.attention.output": "transformer.layer.{}.attention.out_lin",
        "encoder.layer{}.norm1": "transformer.layer.{}.sa_layer_norm",
        "encoder.layer{}.fc1": "transformer.layer.{}.ffn.lin1",
        "encoder.layer{}.fc2": "transformer.layer.{}.ffn.lin2",
        "encoder.layer{}.norm2": "transformer.layer.{}.output_layer_norm",
        "head.pooler": "pre_classifier",
        "head.fc": "classifier",
    },
    token_types=None,
    pooler_activation="relu",
)
_FAMILIES = {"bert": _BERT, "distilbert": _DISTILBERT}
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
_SPECIAL = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "unk", "pad", "mask")}
# For each option of a BertNormalizer, its key in tokenizer_config.json and its default.
_NORMALIZING = {
    "lowercase": ("do_lower_case", True),
    "handle_chinese_chars": ("tokenize_chinese_chars", True),
    "strip_accents": ("strip_accents", None),
}
_BERT_TOKENIZER = re.compile(r"(\w*Bert|Electra|MPNet)Tokenizer(Fast|Legacy)?")
_PLAIN_TOKENIZERS = ("PreTrainedTokenizerFast", "TokenizersBackend")  # They run a tokenizer.json as it is.


class BertFiles:
    """A pretrained model whose architecture is supported.

    With `whole`, it is to run as it was published. Without, only its encoder is wanted, for a new head.
    """

    def __init__(self, source: PathLike, *, whole: bool = False) -> None:
        root = Repository(source)
        self._files = files = root.inside(encoder_folder(root))
        self.source, self.name, self.unreachable = files.source, files.name, files.unreachable
        if files.optional_json("adapter_config.json"):
            raise ValueError(
                f"{self.name} has an adapter in its adapter_config.json, which fnets cannot apply. Merge it into the "
                "weights with PEFT's merge_and_unload, and save that model to a new folder."
            )
        if not (config := files.json("config.json")):
            raise FileNotFoundError(f"{self.name} has no config.json. Give a model as Transformers saves one.")
        self._head = re.search(r"For(Sequence|Token)Classification", str(config.get("architectures")))
        self._sentence = SentenceSettings(root, enabled=whole and not self._head)
        config |= self._sentence.config_overrides
        kind = config.get("model_type")
        if not isinstance(kind, str) or kind not in _FAMILIES:
            raise self._unsupported(f"the architecture {show(kind)}")
        if (positions := config.get("position_embedding_type", "absolute")) != "absolute":
            raise self._unsupported(f"positions of the kind {show(positions)}")
        if config.get("is_decoder") or config.get("is_causal"):
            raise self._unsupported("causal attention")
        if config.get("quantization_config"):
            raise self._unsupported("quantized weights")
        for key in ("auto_map", "transformers_weights"):  # Code of its own, and weights in another file.
            if whole and config.get(key):
                raise files.cannot_apply(f"the setting '{key}'", "config.json")
        self._config, self._kind, self._family = config, kind, _FAMILIES[kind]
        for key in self._family.sizes.values():
            if not (type(config.get(key)) is int and config[key] > 0):
                raise ValueError(f"The config.json of {self.name} needs a whole number above 0 as its '{key}'.")

    def _unsupported(self, what: str) -> ValueError:
        return ValueError(
            f"{self.name} has {what}, which fnets does not support. Choose a BERT or DistilBERT encoder, such as "
            "'sentence-transformers/all-MiniLM-L6-v2' or 'distilbert/distilbert-base-uncased'."
        )

    def fields(self) -> dict[str, Any]:
        """The encoder's fields, without those of a head."""
        keys = self._family.sizes | self._family.options
        fields = {field: self._config[key] for field, key in keys.items() if key in self._config}
        if (activation := str(fields.get("activation", "gelu"))) not in _ACTIVATIONS:
            raise self._unsupported(f"the activation {show(activation)}")
        if self.tokenizer.vocab_size > fields["vocab_size"]:
            raise ValueError(
                f"The tokenizer of {self.name} has {self.tokenizer.vocab_size:,} ids, but its embedding only "
                f"{fields['vocab_size']:,} rows. Put the model's own tokenizer beside it."
            )
        return fields | {"activation": _ACTIVATIONS[activation], "cls_id": self._id("cls"), "sep_id": self._id("sep")}

    def _id(self, role: str) -> int:
        if (token := _content(self._tokenizer_config[f"{role}_token"])) not in self.tokenizer.vocabulary:
            raise ValueError(
                f"The tokenizer of {self.name} lacks {show(token)}. Put the model's own tokenizer beside it."
            )
        return self.tokenizer.vocabulary.index(token)

    @functools.cached_property
    def _tokenizer_config(self) -> dict[str, Any]:
        given = self._files.json("tokenizer_config.json")
        given["tokenizer_class"] = str(given.get("tokenizer_class") or self._config.get("tokenizer_class") or "")
        if "added_tokens_decoder" not in given:  # Which replaces the older files.
            given |= self._files.optional_json("special_tokens_map.json")
        given |= self._sentence.tokenizer_overrides
        return given | {key: given.get(key) or default for key, default in _SPECIAL.items()}

    @functools.cached_property
    def _definition(self) -> dict[str, Any]:
        """The tokenizer.json as it was saved, or what the vocab.txt stands for."""
        given, kind = self._tokenizer_config, self._tokenizer_config["tokenizer_class"]
        if "Japanese" in kind:
            raise self._unsupported("a tokenizer that needs MeCab")
        if kind.endswith("Legacy") and (given.get("never_split") or not given.get("do_basic_tokenize", True)):
            raise self._unsupported(f"never_split or do_basic_tokenize for a {kind} in its tokenizer_config.json")
        if definition := self._files.optional_json("tokenizer.json"):
            return definition
        if (path := self._files.find("vocab.txt")) is None:
            raise FileNotFoundError(
                f"{self.name} has neither a tokenizer.json nor a vocab.txt. Save the model's tokenizer beside it."
            )
        if kind and not _BERT_TOKENIZER.fullmatch(kind):
            raise self._unsupported(f"the tokenizer_class {show(kind)} without a tokenizer.json")
        with open_lines(path) as lines:
            definition = word_piece([line.rstrip("\r\n") for line in lines], lowercase=True)
        definition["model"]["unk_token"] = _content(given["unk_token"])
        return definition

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer, with the settings of all the other files written into its definition."""
        saved = self._parse(self._definition)
        definition, given = json.loads(saved.to_json()), self._tokenizer_config
        normalizer, kind = definition.get("normalizer"), given["tokenizer_class"]
        steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
        for step in steps:
            if step.get("type") == "BertNormalizer" and kind not in _PLAIN_TOKENIZERS:
                for option, (key, default) in _NORMALIZING.items():
                    step[option] = given.get(key, default if _BERT_TOKENIZER.fullmatch(kind) else step.get(option))
        if self._sentence.lowercase and {"type": "Lowercase"} not in steps:
            definition["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *steps]}
        definition["added_tokens"] = self._added_tokens(definition.get("added_tokens") or [], saved.vocabulary)
        tokenizer = saved if definition == json.loads(saved.to_json()) else self._parse(definition)
        for token in definition["added_tokens"]:  # The library numbers them itself, without gaps.
            if tokenizer.vocabulary[token["id"] : token["id"] + 1] != [token["content"]]:
                raise ValueError(
                    f"The tokenizer files of {self.name} disagree on the id of {show(token['content'])}. Load the "
                    "tokenizer in Transformers and save it again."
                )
        return tokenizer

    def _parse(self, definition: dict[str, Any]) -> Tokenizer:
        return Tokenizer.from_json(json.dumps(definition), name=f"The tokenizer of {self.name}")

    def _added_tokens(self, saved: list[dict[str, Any]], vocabulary: list[str]) -> list[dict[str, Any]]:
        """The tokens that are found in a text before it is split. Those with no row in the embedding are left out."""
        given = self._tokenizer_config
        named = [token for key, token in given.items() if key.endswith("_token") and isinstance(token, str | dict)]
        extra = given.get("extra_special_tokens") or given.get("additional_special_tokens") or []
        named += extra.values() if isinstance(extra, dict) else extra
        special = {_content(token): token for token in named}
        ids = {token: vocabulary.index(token) for token in special if token in vocabulary}
        if "added_tokens_decoder" not in given and len(vocabulary) < self._config["vocab_size"]:
            ids |= self._files.optional_json("added_tokens.json")
        tokens = {id: _added_token(id, special.get(token, token), token in special) for token, id in ids.items()}
        tokens |= {token["id"]: token for token in saved}
        for id, token in given.get("added_tokens_decoder", {}).items():
            if int(id) < self._config["vocab_size"]:
                tokens[int(id)] = tokens.get(int(id), {}) | _added_token(int(id), token, token.get("special", False))
        split = given.get("split_special_tokens")
        return [token for _, token in sorted(tokens.items()) if not (split and token["special"])]

    def reading(self) -> dict[str, Any]:
        """The fields that say how much of a text the published model reads, and from which end."""
        given = self._tokenizer_config
        processor = json.loads(self.tokenizer.to_json()).get("post_processor") or {}
        needs_one = given["tokenizer_class"] in _PLAIN_TOKENIZERS
        if (processor or needs_one) and _ids_around_text(processor) != (self._id("cls"), self._id("sep")):
            raise self._files.cannot_apply("a post_processor other than [CLS] text [SEP]", "tokenizer.json")
        positions = self._config["max_position_embeddings"]
        limit = given.get("model_max_length") or given.get("max_len") or positions
        if not (isinstance(limit, int | float) and limit >= 3):
            raise ValueError(
                f"{self.name} has {show(limit)} as the max_seq_length in its sentence_bert_config.json or the "
                "model_max_length in its tokenizer_config.json. Make that a number from 3 up."
            )
        side = given.get("truncation_side") or (self._definition.get("truncation") or {}).get("direction", "right")
        return {"max_length": int(limit) if limit < positions else None, "truncation_side": str(side).lower()}

    def head(self) -> tuple[str, list[str], dict[str, Any]]:
        """The task that the model was saved for, its labels, and the fields that describe its head."""
        if self._head is None:
            return "embed", [], self._sentence.fields(self.tokenizer)
        config = self._config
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
        if self._head[1] == "Token":
            return "tag", labels, {"classes": len(labels), "crf": False}
        fields = {"classes": len(labels), "pooling": "first", "pooler": self._family.pooler_activation}
        return "multilabel" if several else "classify", labels, fields

    def _their_name(self, ours: str) -> str:
        layer, _, kind = ours.rpartition(".")
        numbers = re.findall(r"\.layer(\d+)", layer)
        theirs = self._family.layers[re.sub(r"\.layer\d+", ".layer{}", layer)].format(*numbers)
        return f"{theirs}.{'weight' if kind == 'w' else 'bias'}"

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
            if self._family.token_types and ours == "encoder.positions.w":  # Every token of a single text has type 0.
                types = (self._config.get("type_vocab_size", 2), shape[1])
                return take(name, shape) + take(self._family.token_types, types)[:1]
            return take(name, shape)

        return structure(like).unflatten([value(name, leaf.shape) for name, leaf in named_leaves(like).items()])


def _content(token: str | dict[str, Any]) -> str:
    return token["content"] if isinstance(token, dict) else token


def _added_token(id: int, token: str | dict[str, Any], special: bool) -> dict[str, Any]:
    """An entry of a tokenizer.json's added_tokens."""
    options = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    if isinstance(token, dict):
        options = {key: token.get(key, default) for key, default in options.items()}
    return {"id": id, "content": _content(token), **options, "special": special}


def _ids_around_text(processor: dict[str, Any]) -> tuple[int, ...]:
    """The ids that a post-processor puts before and after one text of type 0. Empty if it does anything else."""
    match processor:
        case {"processors": [only] | [{"type": "ByteLevel"}, only]}:
            return _ids_around_text(only)
        case {"cls": [_, first], "sep": [_, last]}:
            return first, last
        case {"single": [{"SpecialToken": before}, {"Sequence": text}, {"SpecialToken": after}]}:
            ids = [processor["special_tokens"][token["id"]]["ids"] for token in (before, after)]
            return () if any(part["type_id"] for part in (before, text, after)) else (*ids[0], *ids[1])
        case {"single": [{"ids": [first], "type_id": 0}, {"seq": _, "type_id": 0}, {"ids": [last], "type_id": 0}]}:
            return first, last  # Version 2.0 of the format.
    return ()
