"""Between a generation_config.json and the options of generating, in both directions."""

import numbers
from typing import Any

from fnets.models._pretrained import Config
from fnets.runtime import Generation

# For each field of `Generation` that a call cannot set, its key in the file.
_KEYS = {
    "min_p": "min_p",
    "min_tokens": "min_new_tokens",
    "max_length": "max_length",
    "min_length": "min_length",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "length_penalty": "length_penalty",
    "early_stopping": "early_stopping",
    "suppressed": "suppress_tokens",
    "suppressed_first": "begin_suppress_tokens",
}
_KEYS_OF_OPTIONS = {
    "max_tokens": "max_new_tokens",
    "beam": "num_beams",
    "stop": "stop_strings",
    "repetition_penalty": "repetition_penalty",
}
_USUAL_TOP_K = 50  # Of Transformers, where a model samples and names none.

# The other settings that change an answer, each with the value at which it does not.
_NEUTRAL: dict[str, Any] = dict.fromkeys(
    ("typical_p", "encoder_repetition_penalty", "guidance_scale", "num_return_sequences", "num_beam_groups"), 1
)
_NEUTRAL |= dict.fromkeys(
    ("epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size", "diversity_penalty", "penalty_alpha"), 0
)
_NEUTRAL |= dict.fromkeys(("token_healing", "renormalize_logits"), False)
_NEUTRAL |= dict.fromkeys(("top_h", "max_time", "bad_words_ids", "force_words_ids", "constraints", "sequence_bias"))
_NEUTRAL |= dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids", "dola_layers"))
_NEUTRAL |= dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"))


def token_ids(config: Config, key: str, vocab_size: int) -> tuple[int, ...]:
    """A setting that is an id, a list of them, or absent."""
    given = config.get(key)
    if given is None:
        return ()
    ids = given if isinstance(given, list) else [given]
    if not all(type(id) is int and 0 <= id < vocab_size for id in ids):
        raise NotImplementedError(f"a '{key}' that is not among its {vocab_size:,} tokens")
    return tuple(ids)


def _other_fields(given: Config, vocab_size: int) -> dict[str, Any]:
    fields = {}
    for field, key in _KEYS.items():
        if field.startswith("suppressed"):
            fields[field] = token_ids(given, key, vocab_size)
        elif key in given:
            if not isinstance(given[key], numbers.Real) and (key, given[key]) != ("early_stopping", "never"):
                raise NotImplementedError(f"a '{key}' that is no number")
            fields[field] = given[key]
    return fields


def read_generation(config: Config, vocab_size: int) -> Generation:
    """Raises NotImplementedError, naming the setting, for one that cannot be applied."""
    given = {key: value for key, value in config.items() if value is not None and value != []}
    for key, neutral in _NEUTRAL.items():
        if given.get(key, neutral) != neutral:
            raise NotImplementedError(f"the setting '{key}'")
    options = {field: given.get(key) for field, key in _KEYS_OF_OPTIONS.items()}
    if given.get("do_sample"):
        if given.get("num_beams", 1) != 1:
            raise NotImplementedError("both 'do_sample' and 'num_beams'")
        options |= {"temperature": given.get("temperature", 1), "top_p": given.get("top_p")}
        options["top_k"] = config.get("top_k", _USUAL_TOP_K)
    try:
        return Generation(**_other_fields(given, vocab_size)).with_options(options)
    except ValueError as error:
        raise NotImplementedError(f"a setting out of range ({str(error).rstrip('.')})") from None


def generation_settings(generation: Generation) -> dict[str, Any]:
    """The reverse of `read_generation`."""
    changed = generation.to_json()
    settings = {key: changed[field] for field, key in (_KEYS | _KEYS_OF_OPTIONS).items() if field in changed}
    if not generation.samples:
        settings.pop("min_p", None)
        return settings
    sampling = {"temperature": generation.temperature, "top_k": generation.top_k, "top_p": generation.top_p}
    return settings | {"do_sample": True, **sampling}
