"""The files of Sentence Transformers: the steps after the encoder, and the settings of the whole model.

They have the older names and keys, which more versions and other runtimes read.
"""

from typing import Any, NamedTuple

import numpy as np

from fnets.models._pretrained.names import TORCH_CLASSES
from fnets.models._pretrained.sentence_transformers import ModelType
from fnets.models._pretrained.writing.base import Export, Files, json_file, tensors_file


class _Step(NamedTuple):
    kind: str
    files: Files


_NORMALIZE = _Step("Normalize", {})


def _pooling(export: Export) -> _Step:
    takes_first = export.module.pooling == "first"
    config = {
        "word_embedding_dimension": export.module.width,
        "pooling_mode_cls_token": takes_first,
        "pooling_mode_mean_tokens": not takes_first,
        "pooling_mode_max_tokens": False,
        "pooling_mode_mean_sqrt_len_tokens": False,
        "include_prompt": export.prompts.end_id is None,
    }
    return _Step("Pooling", {"config.json": json_file(config)})


def _dense(w: np.ndarray, b: np.ndarray, activation: str | None, **settings: Any) -> _Step:
    config = {
        "in_features": w.shape[0],
        "out_features": w.shape[1],
        "bias": True,
        "activation_function": TORCH_CLASSES[activation],
    }
    weights = tensors_file({"linear.weight": w.T, "linear.bias": b})
    return _Step("Dense", {"config.json": json_file(config | settings), "model.safetensors": weights})


def _head(export: Export, model_type: ModelType) -> list[_Step]:
    module = export.module
    params = export.params
    steps = []
    if module.pooler_norm or module.pooler not in TORCH_CLASSES:
        raise ValueError(
            f"This model's head, with pooler={module.pooler!r} and pooler_norm={module.pooler_norm}, has no equal in "
            "Sentence Transformers, which it needs for its pooling or its prompt. Train a head that Transformers has, "
            "with Encoder.from_pretrained(name, transformers_head=True)."
        )
    if module.pooler is not None:
        steps.append(_dense(params["head.pooler.w"], params["head.pooler.b"], module.pooler))
    if model_type == "CrossEncoder":  # It applies its own activation.
        return [*steps, _dense(params["head.fc.w"], params["head.fc.b"], None, module_output_name="scores")]
    activation = None if export.last_step == "normalize" else export.last_step
    return [*steps, _dense(params["head.fc.w"], params["head.fc.b"], activation)]


def _is_cut_before_normalize(export: Export) -> bool:
    """The truncate_dim of Sentence Transformers applies last, so this takes a dense layer that keeps some features."""
    module = export.module
    is_cut = module.truncate_dim is not None and module.truncate_dim < module.width
    return is_cut and export.last_step == "normalize"


def _steps(export: Export, model_type: ModelType) -> list[_Step]:
    module = export.module
    steps = [_pooling(export)]
    if module.linear_probe or (module.normalize and not module.classes):
        steps.append(_NORMALIZE)
    if module.classes:
        steps += _head(export, model_type)
    elif _is_cut_before_normalize(export):
        kept = np.eye(module.width, module.truncate_dim, dtype=np.float32)
        steps.append(_dense(kept, np.zeros(kept.shape[1], np.float32), None))
    if export.last_step == "normalize" and steps[-1] != _NORMALIZE:
        steps.append(_NORMALIZE)
    return steps


def activation_of_scores(export: Export) -> str:
    """The class that a cross-encoder applies. It has an argument of its own for the softmax."""
    if export.last_step == "sigmoid":
        return TORCH_CLASSES["sigmoid"]
    return TORCH_CLASSES[None]


def _model_config(export: Export, model_type: ModelType) -> dict[str, Any]:
    module = export.module
    config: dict[str, Any] = {
        "model_type": model_type,
        "prompts": dict(export.prompts.texts),
        "default_prompt_name": export.prompts.default,
    }
    if model_type == "CrossEncoder":
        return config | {"activation_fn": activation_of_scores(export)}
    config["similarity_fn_name"] = export.similarity
    if module.truncate_dim is not None and not module.classes and not _is_cut_before_normalize(export):
        config["truncate_dim"] = module.truncate_dim
    return config


def sentence_files(export: Export, model_type: ModelType, encoder_folder: str) -> Files:
    """All files but those of Transformers, which lie in `encoder_folder`. That is empty, or ends with a slash."""
    settings = {"max_seq_length": export.module.token_limit, "do_lower_case": False}
    files = {
        "config_sentence_transformers.json": json_file(_model_config(export, model_type)),
        f"{encoder_folder}sentence_bert_config.json": json_file(settings),
    }
    modules = [_entry(0, encoder_folder.rstrip("/"), "Transformer")]
    for number, step in enumerate(_steps(export, model_type), 1):
        path = f"{number}_{step.kind}"
        modules.append(_entry(number, path, step.kind))
        files |= {f"{path}/{name}": contents for name, contents in step.files.items()}
    return files | {"modules.json": json_file(modules)}


def _entry(number: int, path: str, kind: str) -> dict[str, Any]:
    return {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
