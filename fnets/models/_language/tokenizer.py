"""A language model's tokenizer as Transformers 5 runs it. Some of its classes rebuild parts of the tokenizer.json."""

import json
from collections.abc import Mapping
from typing import Any

from fnets.models._pretrained import Definition, normalizer_steps
from fnets.runtime import Tokenizer


def _metaspace(scheme: str, *, split: bool) -> Definition:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def _of_gpt2(definition: Definition, settings: Mapping[str, Any]) -> Definition:
    adds_space = bool(settings.get("add_prefix_space"))
    split = {"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": True, "use_regex": True}
    return {"normalizer": None, "pre_tokenizer": split}


def _of_t5(definition: Definition, settings: Mapping[str, Any]) -> Definition:
    steps = normalizer_steps(definition)
    pieces = _metaspace("always", split=True)
    return {
        "normalizer": next((step for step in steps if step.get("type") == "Precompiled"), None),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, pieces]},
        "decoder": pieces,
    }


def _of_llama(definition: Definition, settings: Mapping[str, Any]) -> Definition:
    """Some models name this class for a tokenizer that is not SentencePiece's. Their file is then right."""
    if not definition["model"].get("byte_fallback"):
        return {}
    decoders: list[Definition] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    else:
        scheme = "always" if settings.get("legacy") else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    decoder = {"type": "Sequence", "decoders": decoders}
    return {"normalizer": None, "pre_tokenizer": _metaspace(scheme, split=False), "decoder": decoder}


_CLASSES = {"GPT2Tokenizer": _of_gpt2, "T5Tokenizer": _of_t5, "LlamaTokenizer": _of_llama}


def as_its_class_runs_it(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> Tokenizer:
    """`settings` are those of tokenizer_config.json."""
    rebuild = _CLASSES.get(settings["tokenizer_class"].removesuffix("Fast"))
    if rebuild is None:
        return tokenizer
    definition = json.loads(tokenizer.to_json())
    return Tokenizer(definition | rebuild(definition, settings))


def tidies_spaces(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> bool:
    """Whether Transformers cleans up spaces when it decodes. It never does for BPE, whose spaces are all meant."""
    if not settings.get("clean_up_tokenization_spaces"):
        return False
    return "merges" not in json.loads(tokenizer.to_json())["model"]
