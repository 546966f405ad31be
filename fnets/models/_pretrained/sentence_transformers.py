"""What the files of Sentence Transformers say to do before and after an encoder."""

from typing import Any

from fnets._core import show
from fnets.data import Tokenizer
from fnets.models._pretrained.hub import Repository

_STEPS = ["Transformer", "Pooling", "Normalize"]
_POOLING = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}
# The first file sentence_<name>_config.json that exists holds the Transformer step's settings, whatever its family.
_CONFIG_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# The Transformer step's settings for which fnets has only one behaviour.
_FIXED = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    "processing_kwargs": {},
    "tokenizer_name_or_path": None,
}
_HARMLESS_MODEL_ARGS = {"dtype", "torch_dtype", "attn_implementation", "add_pooling_layer", "trust_remote_code"}
_TEXT_BEGINNINGS = ("a", "s", "The", "1", ".", "字")  # To try a prompt on.


def encoder_folder(files: Repository) -> str:
    """The subfolder that holds the encoder and its tokenizer, which is usually empty."""
    steps = files.optional_json("modules.json", list)
    if not all(isinstance(step, dict) and isinstance(step.get("path", ""), str) for step in steps):
        raise ValueError(f"The modules.json of {files.name} is damaged: a step has no path. Fetch it again.")
    return steps[0].get("path", "") if steps else ""


def _pooling_mode(pool: dict[str, Any]) -> str:
    flags = [key.removeprefix("pooling_mode_") for key in pool if key.startswith("pooling_mode_") and pool[key]]
    modes = pool.get("pooling_mode") or flags or "mean"
    return " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)


def published_pooling(files: Repository) -> str:
    """The pooling that an embedding model was trained with, if an `Encoder` has it, and otherwise the mean."""
    pools = [step for step in files.optional_json("modules.json", list) if str(step.get("type")).endswith(".Pooling")]
    settings = files.inside(pools[0].get("path", "")).optional_json("config.json") if pools else {}
    return _POOLING.get(_pooling_mode(settings), "mean")


class SentenceSettings:
    """The settings of an embedding model. With no modules.json, or if not `enabled`, there are none."""

    def __init__(self, files: Repository, *, enabled: bool) -> None:
        self._files = files
        self._steps: list[dict[str, Any]] = files.optional_json("modules.json", list) if enabled else []
        self._model: dict[str, Any] = files.optional_json("config_sentence_transformers.json") if self._steps else {}
        if (kind := self._model.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
            raise files.cannot_apply(f"the model_type {show(kind)}", "config_sentence_transformers.json")
        for number, step in enumerate(self._steps):
            package, _, kind = str(step.get("type")).rpartition(".")
            if not package.startswith("sentence_transformers") or [kind] != _STEPS[number : number + 1]:
                raise files.cannot_apply(f"{show(step.get('type'), 120)} as step {number}", "modules.json")
        file, given = self._transformer_settings()
        for key, value in _FIXED.items():
            if (given.get(key) or value) != value:
                raise files.cannot_apply(f"the {key} {show(given[key])}", file)

        def arguments(old_key: str, new_key: str) -> dict[str, Any]:
            if not isinstance(found := given.get(old_key, given.get(new_key)) or {}, dict):
                raise ValueError(f"The {file} of {files.name} needs a JSON dict as its '{old_key}' or '{new_key}'.")
            return found

        if unknown := set(arguments("model_args", "model_kwargs")) - _HARMLESS_MODEL_ARGS:
            raise files.cannot_apply(f"the model argument {show(min(unknown))}", file)
        self.lowercase = bool(given.get("do_lower_case"))
        self.config_overrides = arguments("config_args", "config_kwargs")
        self.tokenizer_overrides = arguments("tokenizer_args", "processor_kwargs")
        if given.get("max_seq_length") is not None:
            self.tokenizer_overrides.setdefault("model_max_length", given["max_seq_length"])

    def _transformer_settings(self) -> tuple[str, dict[str, Any]]:
        for name in _CONFIG_NAMES if self._steps else ():
            file = f"sentence_{name}_config.json"
            if given := self._step_json(0, file):
                return file, given
        return "", {}

    def _step_json(self, number: int, file: str = "config.json") -> dict[str, Any]:
        if number >= len(self._steps):
            return {}
        return self._files.inside(self._steps[number].get("path", "")).optional_json(file)

    def fields(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """The `Encoder`'s fields for the prompt and for what follows the last block."""
        pool, normalize = self._step_json(1), self._step_json(2)
        if (mode := _pooling_mode(pool)) not in _POOLING:
            raise self._files.cannot_apply(f"the pooling {show(mode)}", f"{self._steps[1].get('path')}/config.json")
        for key in ("module_input_name", "module_output_name"):
            if normalize.get(key) not in (None, "sentence_embedding"):
                file = f"{self._steps[2].get('path')}/config.json"
                raise self._files.cannot_apply(f"the {key} {show(normalize[key])}", file)
        size = self._model.get("truncate_dim")
        if size is not None and not (type(size) is int and size > 0):
            raise self._files.cannot_apply(f"the truncate_dim {show(size)}", "config_sentence_transformers.json")
        fields = {"pooling": _POOLING[mode], "normalize": len(self._steps) == len(_STEPS), "truncate_dim": size}
        if not (prompt := self._prompt()):
            return fields
        ids = self._prompt_ids(prompt, tokenizer)
        pool_start = 0 if pool.get("include_prompt", True) else 1 + len(ids)
        return fields | {"prompt_ids": tuple(ids), "pool_start": pool_start}

    def _prompt(self) -> str:
        prompts = {"query": "", "document": ""} | (self._model.get("prompts") or {})  # Those two always exist.
        name = self._model.get("default_prompt_name")
        if name is not None and name not in prompts:
            raise ValueError(
                f"The config_sentence_transformers.json of {self._files.name} has the default_prompt_name "
                f"{show(name)}, but no prompt of that name. Add it to 'prompts', or remove the default."
            )
        return prompts.get(name) or ""

    def _prompt_ids(self, prompt: str, tokenizer: Tokenizer) -> list[int]:
        """Sentence Transformers joins the strings and fnets the ids, which must come to the same."""
        ids, *beginnings = tokenizer.encode([prompt, *_TEXT_BEGINNINGS]).to_list()
        joined = tokenizer.encode([prompt + text for text in _TEXT_BEGINNINGS]).to_list()
        if joined != [ids + beginning for beginning in beginnings]:
            raise ValueError(
                f"The default prompt {show(prompt)} in the config_sentence_transformers.json of {self._files.name} "
                "would fuse with a text's first word. In a copy of the model, remove 'default_prompt_name', and put "
                "the prompt before each text yourself."
            )
        return ids
