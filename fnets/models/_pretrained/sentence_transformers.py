"""What the files of Sentence Transformers say to do before and after an encoder."""

from typing import Any, Literal

from fnets.models._pretrained.hub import Repository
from fnets.runtime import Prompts, show

ModelType = Literal["SentenceTransformer", "CrossEncoder"]

_MODEL_FILE = "config_sentence_transformers.json"
_STEPS = {"SentenceTransformer": ["Transformer", "Pooling", "Normalize"], "CrossEncoder": ["Transformer"]}
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_POOLING = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}
# The first file sentence_<name>_config.json that exists holds the Transformer step's settings, whatever its family.
_CONFIG_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# The Transformer step's settings for which fnets has only one behaviour.
_FIXED: dict[str, Any] = {
    "processing_kwargs": {},
    "tokenizer_name_or_path": None,
    "query_length": None,
    "document_length": None,
    "query_expansion": None,
}
_FIXED_BY_TYPE = {
    "SentenceTransformer": {
        "transformer_task": "feature-extraction",
        "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        "module_output_name": "token_embeddings",
    },
    "CrossEncoder": {
        "transformer_task": "sequence-classification",
        "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
        "module_output_name": "scores",
    },
}
_HARMLESS_MODEL_ARGS = {"dtype", "torch_dtype", "attn_implementation", "add_pooling_layer", "trust_remote_code"}


def encoder_folder(files: Repository) -> str:
    """The subfolder that holds the encoder and its tokenizer, which is usually empty."""
    if files.is_out_of_reach("modules.json"):  # Then the encoder is at the top, or reading its files will fail.
        return ""
    steps = files.json("modules.json", list)
    if not all(isinstance(step, dict) and isinstance(step.get("path", ""), str) for step in steps):
        raise ValueError(f"The modules.json of {files.name} is damaged: a step has no path. Fetch it again.")
    if steps:
        return steps[0].get("path", "")
    return ""


def is_cross_encoder(files: Repository) -> bool:
    """Whether Sentence Transformers saved the model as a cross-encoder, with settings of its own."""
    return bool(files.json("modules.json", list)) and files.json(_MODEL_FILE).get("model_type") == "CrossEncoder"


def step_kind(step: dict[str, Any]) -> str:
    """The name of the class of a step in modules.json, such as "Pooling"."""
    return str(step.get("type")).rpartition(".")[2]


def _pooling_mode(pool: dict[str, Any]) -> str:
    flags = [key.removeprefix("pooling_mode_") for key in pool if key.startswith("pooling_mode_") and pool[key]]
    modes = pool.get("pooling_mode") or flags or "mean"
    if isinstance(modes, list):
        return " and ".join(map(str, modes))
    return str(modes)


def published_pooling(files: Repository) -> str:
    """The pooling that an embedding model was trained with, or the mean if its files name none."""
    remedy = "To train its encoder all the same, give Encoder.from_pretrained pooling='mean' or pooling='first'"
    settings = {}
    for step in files.json("modules.json", list):
        kind = step_kind(step)
        if kind not in _STEPS["SentenceTransformer"]:
            raise ValueError(f"{files.name} has the step {show(kind)}, which fnets cannot apply. {remedy}.")
        if kind == "Pooling":
            settings = _pooling_settings(files, step)
    mode = _pooling_mode(settings)
    if mode not in _POOLING:
        raise ValueError(f"{files.name} has the pooling {show(mode)}, which fnets cannot apply. {remedy}.")
    return _POOLING[mode]


def _pooling_settings(files: Repository, step: dict[str, Any]) -> dict[str, Any]:
    folder = files.inside(step.get("path", ""))
    if folder.find("config.json") is None:
        raise FileNotFoundError(
            f"{files.name} lacks {step.get('path')}/config.json, which says how it pools. Copy the whole model."
        )
    return folder.json("config.json")


class SentenceSettings:
    """The settings of a model of this type. With no modules.json, or with no type, there are none.

    Args:
        has_dense_steps: the steps after the pooling are a head, which `DenseSteps` reads.
    """

    def __init__(self, files: Repository, model_type: ModelType | None, *, has_dense_steps: bool = False) -> None:
        self._files = files
        self._steps: list[dict[str, Any]] = files.json("modules.json", list) if model_type else []
        self._model: dict[str, Any] = files.json(_MODEL_FILE) if self._steps else {}
        expected = model_type or "SentenceTransformer"
        kind = self._model.get("model_type", "SentenceTransformer")
        if kind != expected:
            raise files.cannot_apply(f"the model_type {show(kind)}", _MODEL_FILE)
        if has_dense_steps:  # Even a cross-encoder then begins as a model that embeds does.
            self._steps = self._steps[:2]
            expected = "SentenceTransformer"
        for number, step in enumerate(self._steps):
            package, _, kind = str(step.get("type")).rpartition(".")
            if not package.startswith("sentence_transformers") or [kind] != _STEPS[expected][number : number + 1]:
                raise files.cannot_apply(f"{show(step.get('type'), 120)} as step {number}", "modules.json")
        file, given = self._transformer_settings()
        for key, value in (_FIXED_BY_TYPE[expected] | _FIXED).items():
            if (given.get(key) or value) != value:
                raise files.cannot_apply(f"the {key} {show(given[key])}", file)

        def arguments(old_key: str, new_key: str) -> dict[str, Any]:
            found = given.get(old_key, given.get(new_key)) or {}
            if not isinstance(found, dict):
                raise ValueError(f"The {file} of {files.name} needs a JSON dict as its '{old_key}' or '{new_key}'.")
            return found

        unknown = set(arguments("model_args", "model_kwargs")) - _HARMLESS_MODEL_ARGS
        if unknown:
            raise files.cannot_apply(f"the model argument {show(min(unknown))}", file)
        self.activation: str | None = self._model.get("activation_fn")
        self.lowercase = bool(given.get("do_lower_case"))
        self.config_overrides = arguments("config_args", "config_kwargs")
        self.tokenizer_overrides = arguments("tokenizer_args", "processor_kwargs")
        if given.get("max_seq_length") is not None:
            self.tokenizer_overrides.setdefault("model_max_length", given["max_seq_length"])

    def _transformer_settings(self) -> tuple[str, dict[str, Any]]:
        for name in _CONFIG_NAMES:
            file = f"sentence_{name}_config.json"
            given = self._step_json(0, file)
            if given:
                return file, given
        return "", {}

    def _step_json(self, number: int, file: str = "config.json") -> dict[str, Any]:
        if number >= len(self._steps):
            return {}
        return self._files.inside(self._steps[number].get("path", "")).json(file)

    def _pool(self) -> dict[str, Any]:
        if len(self._steps) < 2:
            return {}
        return _pooling_settings(self._files, self._steps[1])

    def fields(self) -> dict[str, Any]:
        """The `Encoder`'s fields for what follows the last block of a model that embeds."""
        mode = _pooling_mode(self._pool())
        if mode not in _POOLING:
            raise self._files.cannot_apply(f"the pooling {show(mode)}", f"{self._steps[1].get('path')}/config.json")
        normalize = self._normalize_settings()
        for key in ("module_input_name", "module_output_name"):
            if normalize.get(key) not in (None, "sentence_embedding"):
                file = f"{self._steps[2].get('path')}/config.json"
                raise self._files.cannot_apply(f"the {key} {show(normalize[key])}", file)
        size = self._model.get("truncate_dim")
        if size is not None and not (type(size) is int and size > 0):
            raise self._files.cannot_apply(f"the truncate_dim {show(size)}", _MODEL_FILE)
        return {"pooling": _POOLING[mode], "normalize": len(self._steps) > 2, "truncate_dim": size}

    def _normalize_settings(self) -> dict[str, Any]:
        """Few models have this file, and it could only lead to a refusal, so it is not worth a network."""
        if len(self._steps) < 3 or self._files.inside(self._steps[2].get("path", "")).is_out_of_reach("config.json"):
            return {}
        return self._step_json(2)

    def similarity(self) -> str:
        """How the model's embeddings are compared."""
        name = self._model.get("similarity_fn_name") or "cosine"
        if name not in _SIMILARITIES:
            raise self._files.cannot_apply(f"the similarity_fn_name {show(name)}", _MODEL_FILE)
        return name

    def prompts(self, unused_id: int) -> Prompts | None:
        """None if all are empty. `unused_id` marks where a prompt ends, if the pool leaves prompts out."""
        given = self._model.get("prompts") or {}
        if not isinstance(given, dict) or not all(isinstance(text, str | None) for text in given.values()):
            raise ValueError(f"The {_MODEL_FILE} of {self._files.name} needs a JSON dict of texts as its 'prompts'.")
        texts = {name: text or "" for name, text in given.items()}
        default = self._model.get("default_prompt_name")
        if default is not None and default not in (*texts, *Prompts.ALWAYS_KNOWN):
            raise ValueError(
                f"The {_MODEL_FILE} of {self._files.name} has the default_prompt_name {show(default)}, but no prompt "
                "of that name. Add it to 'prompts', or remove the default."
            )
        if not any(texts.values()):
            return None
        if self._pool().get("include_prompt", True):
            return Prompts(texts, default)
        return Prompts(texts, default, end_id=unused_id)
