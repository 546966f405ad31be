"""The files from which Transformers loads a language model."""

import json
from collections.abc import Sequence
from typing import Any

from fnets._core import fields_of
from fnets.models._language.architecture import Architecture
from fnets.models._language.families import known_families
from fnets.models._language.generation_config import generation_settings
from fnets.models._language.weights import stored_weights
from fnets.models._pretrained import (
    NAME_OF_ACTIVATION,
    Definition,
    Files,
    Template,
    json_file,
    portable_definition,
    template_processor,
    tensors_file,
)
from fnets.runtime import LanguageInput, LanguageOutput

_CARD = """\
---
library_name: transformers
---

fnets wrote this model for `{loader}`. `fnets.pretrained(folder)` reads it back.

With `folder` as the path of this folder:

```python
from transformers import {loader}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
ids = {loader}.from_pretrained(folder).generate(**tokenizer("A prompt.", return_tensors="pt"))
print(tokenizer.decode(ids[0], skip_special_tokens=True))
```
"""


def _post_processor(input: LanguageInput) -> Definition:
    """It puts the input's own ids around a text."""

    def around(text: str) -> Template:
        pieces: list[int | str] = [*input.before, text, *input.after]
        return [(piece, 0) for piece in pieces]

    return template_processor(around("A"), around("A") + around("B"), input.tokenizer.vocabulary)


def _tokenizer_files(output: LanguageOutput) -> Files:
    """They name the plain class, which runs a tokenizer.json as it is."""
    input = output.input
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": input.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": output.tidies_spaces,
        **input.named_tokens,
    }
    definition = portable_definition(input.tokenizer) | {"post_processor": _post_processor(input)}
    files = {
        "tokenizer.json": json.dumps(definition, ensure_ascii=False).encode(),
        "tokenizer_config.json": json_file(settings),
    }
    if input.chat_template:
        files["chat_template.jinja"] = input.chat_template.encode()
    return files


def _eos_setting(end_ids: Sequence[int]) -> int | list[int] | None:
    if not end_ids:
        return None
    if len(end_ids) == 1:
        return end_ids[0]
    return list(end_ids)


def _token_settings(input: LanguageInput) -> dict[str, Any]:
    vocabulary = input.tokenizer.vocabulary
    padding = input.named_tokens.get("pad_token")
    return {
        "bos_token_id": None if input.has_encoder else input.start_id,
        "decoder_start_token_id": input.start_id if input.has_encoder else None,
        "eos_token_id": _eos_setting(input.end_ids),
        "pad_token_id": vocabulary.index(padding) if padding in vocabulary else None,
    }


def language_files(net: Architecture, params: Any, output: LanguageOutput) -> tuple[str, Files]:
    """The name of the class that loads the model, and the contents of each file by its name."""
    if net.model_type not in known_families():
        raise ValueError("This LanguageModel has no model_type. Make it with LanguageModel.from_pretrained(name).")
    family = known_families()[net.model_type]
    fields = fields_of(net) | {"activation": NAME_OF_ACTIVATION[net.activation]}
    if net.attention_dropout is None:
        fields["attention_dropout"] = net.dropout
    if not net.has_position_table:
        fields["positions"] = net.context
    tokens = _token_settings(output.input)
    config = {"architectures": [family.class_name], "model_type": net.model_type, "dtype": "float32"}
    config |= {key: fields[field] for field, key in family.sizes.items()} | family.settings(fields) | tokens
    generation = generation_settings(output.generation) | tokens
    if "max_length" not in generation:
        generation.setdefault("max_new_tokens", output.usual_max_tokens)
    loader = "AutoModelForSeq2SeqLM" if net.encoder_depth else "AutoModelForCausalLM"
    return loader, {
        "config.json": json_file(config),
        "generation_config.json": json_file(generation),
        "model.safetensors": tensors_file(stored_weights(net, family, params)),
        "README.md": _CARD.format(loader=loader).encode(),
        **_tokenizer_files(output),
    }
