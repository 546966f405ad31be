"""Putting what a model's inputs and task do into the terms of its `Encoder`, for `to_transformers`."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from fnets._core import named_leaves
from fnets.inference._model import Model
from fnets.runtime import Text, Words, allowed_moves, show_all, warn_the_caller
from fnets.tasks import Classify, Embed, Match, Multilabel, Regress, Tag

if TYPE_CHECKING:
    from fnets.models import Export


def _first_input(model: Model) -> Text:
    """The input whose tokenizer, limits and prompts hold for the model."""
    inputs: list[Any] = list(model.inputs.values())
    kind = Words if model.task_spec.per_token else Text
    are_texts = all(type(one) is kind for one in inputs)
    if not are_texts or any(one.tokenizer != inputs[0].tokenizer or one.prompts.text for one in inputs[1:]):
        raise ValueError(
            f"Transformers reads texts with one tokenizer, but this model's inputs are of the kinds "
            f"{show_all([one.name for one in inputs])}, or differ in their tokenizers or prompts. Train it on texts."
        )
    return inputs[0]


def _module_as_it_reads(model: Model, text: Text) -> Any:
    """The module with the input's limit on tokens, if that limit is lower than its own. Words get no prompt."""
    module = model.module
    if model.task_spec.per_token:
        return module.clone(prompt_ids=())
    if text.max_length is None:
        return module
    limit = text.max_length - text.reserved + module.added_tokens()
    if limit > module.token_limit:
        return module
    return module.clone(max_length=limit, truncation_side=text.cut)


def _word_options(text: Text) -> dict[str, Any]:
    """The options of `Words`, but for the words that stay in one piece, which come from the training texts."""
    if not isinstance(text, Words):
        return {}
    splitting = dataclasses.replace(text.splitting, whole=frozenset())
    return {"splitting": splitting.to_json(), "sentences": text.sentences}


def _with_last_layer_scaled(export: "Export", scale: np.ndarray, shift: np.ndarray) -> "Export":
    """Each output is multiplied by its `scale`, and then gets its `shift`."""
    w = export.params["head.fc.w"] * scale[None]
    b = export.params["head.fc.b"] * scale + shift
    layer = {"head.fc.w": w.astype(np.float32), "head.fc.b": b.astype(np.float32)}
    return dataclasses.replace(export, params={**export.params, **layer})


def _as_classifier(export: "Export", task: Classify, temperature: float) -> "Export":
    if task.thresholds or task.min_confidence is not None:
        rule = "thresholds" if task.thresholds else "a minimum confidence"
        raise ValueError(
            f"This model has {rule}, which Transformers cannot apply, so its answers would differ. Export "
            "model.with_threshold({}), which has neither thresholds nor a minimum confidence, or give "
            "--drop-thresholds. Then apply your rule to the probabilities."
        )
    count = len(task.labels)
    export = _with_last_layer_scaled(export, np.full(count, 1 / temperature), np.zeros(count))
    if isinstance(task, Multilabel):
        return dataclasses.replace(export, last_step="sigmoid")
    return dataclasses.replace(export, last_step="softmax")


def _as_regression(export: "Export", task: Regress) -> "Export":
    if task.offset.any():
        column = int(np.abs(task.offset).argmax())
        raise ValueError(
            f"The target {task.names[column]!r} lies around {task.offset[column]:.6g}, where the float32 of "
            "Transformers has too few digits left for its changes. Subtract that from the targets, and train again."
        )
    sigmoids = int(task.logistic) + int(export.module.sigmoid)
    if not sigmoids:
        return _with_last_layer_scaled(export, task.scale, task.mean)
    if sigmoids > 1 or task.mean.any() or (task.scale != 1).any():
        raise ValueError(
            "This model changes its scores after a sigmoid, which Transformers cannot do. Train it without giving "
            "Encoder.from_pretrained sigmoid=True."
        )
    return dataclasses.replace(export, last_step="sigmoid")


def _as_embedder(export: "Export", task: Embed) -> "Export":
    if export.notes.pairs or (export.module.classes and export.module.sigmoid):
        raise ValueError(
            "Sentence Transformers embeds single texts, with no sigmoid. Train the Encoder without giving it "
            "separators or sigmoid=True."
        )
    last_step: Any = "normalize" if isinstance(task, Match) else None
    return dataclasses.replace(export, last_step=last_step, similarity=task.similarity)


def _task_options(task: Any) -> dict[str, Any]:
    """The task's options that change the answers, and that the files of the other libraries do not hold."""
    if isinstance(task, Tag):
        return task.options
    if isinstance(task, Regress):
        return {"gives_logits": task.gives_logits}
    return {}


def _export_of(model: Model) -> "Export":
    from fnets.models import Export, Notes  # It imports Flax, which a loaded model does without.

    task = model.task_spec
    if type(task) not in (Classify, Multilabel, Regress, Tag, Embed, Match):
        raise ValueError(
            f"Transformers has no equal for the task {type(task).__name__}. Train with a built-in task that "
            "classifies, regresses, tags or matches, or ship this model with fnets.save."
        )
    text = _first_input(model)
    module = _module_as_it_reads(model, text)
    labels = task.names if isinstance(task, Regress) else model.labels
    notes = Notes(
        task=task.name,
        outputs=len(labels),
        pairs=bool(module.separators),
        task_options=_task_options(task),
        word_options=_word_options(text),
        prompt_ids=module.prompt_ids,
    )
    params = {name: np.asarray(array, np.float32) for name, array in named_leaves(model.params).items()}
    export = Export(module, params, text.tokenizer, text.prompts, labels, notes, for_words=task.per_token)
    if isinstance(task, Classify):
        return _as_classifier(export, task, model.temperature)
    if isinstance(task, Regress):
        return _as_regression(export, task)
    if isinstance(task, Embed):
        return _as_embedder(export, task)
    return export


def files_of_encoder(model: Model) -> tuple[str, dict[str, bytes]]:
    """The name of the class that loads the model, and the contents of each file by its path in the folder."""
    from fnets.models import encoder_files

    found = encoder_files(_export_of(model))
    task = model.task_spec
    if isinstance(task, Tag) and not allowed_moves(task.labels, task.scheme).all():
        warn_the_caller(
            f"Transformers will give this tagger's logits, but it takes each word's likeliest tag, where fnets takes "
            f"the likeliest tags that keep to the scheme {task.scheme}. For the same tags in both, train with "
            "Encoder.from_pretrained(name, transformers_head=True)."
        )
    return found
