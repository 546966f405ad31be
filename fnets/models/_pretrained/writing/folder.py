"""Choosing the class that computes what a model does, and gathering the files for that class."""

from typing import Any

from fnets.models._pretrained.names import SEVERAL_LABELS
from fnets.models._pretrained.notes import with_notes
from fnets.models._pretrained.sentence_transformers import ModelType
from fnets.models._pretrained.writing.architecture import Architecture, architecture_of
from fnets.models._pretrained.writing.base import Export, Files, json_file, tensors_file
from fnets.models._pretrained.writing.card import model_card
from fnets.models._pretrained.writing.steps import activation_of_scores, sentence_files
from fnets.models._pretrained.writing.tokenizer import TokenizerWriter
from fnets.models._pretrained.writing.weights import stored_weights

_REMEDY = "Train it with Encoder.from_pretrained(name, transformers_head=True), or with --transformers-head"
# With the encoder at the top, AutoModelForSequenceClassification would load it under a random head.
_HIDDEN_ENCODER = "0_Transformer/"


def _label_config(export: Export) -> dict[str, Any]:
    """The labels, and the problem_type by which a pipeline chooses its last step."""
    if not export.labels:
        return {}
    config: dict[str, Any] = {
        "id2label": {str(number): label for number, label in enumerate(export.labels)},
        "label2id": {label: number for number, label in enumerate(export.labels)},
    }
    if export.for_words:
        return config
    if export.last_step == "softmax":
        config["problem_type"] = "single_label_classification"
    elif export.last_step is None:
        config["problem_type"] = "regression"
    elif len(export.labels) > 1:  # A single score gets a sigmoid unasked.
        config["problem_type"] = SEVERAL_LABELS
    if export.notes.pairs:
        config["sentence_transformers"] = {"activation_fn": activation_of_scores(export)}
    return config


def _transformers_files(export: Export, architecture: Architecture, *, with_head: bool) -> Files:
    tokenizer = TokenizerWriter(export, architecture.family)
    config = architecture.config(tokenizer.pad_id) | _label_config(export)
    params = export.params
    if with_head:
        config |= architecture.head_config(for_words=export.for_words)
    else:
        params = {name: array for name, array in params.items() if not name.startswith("head.")}
    tensors, settings = stored_weights(params, architecture.family, config, for_words=export.for_words)
    return tokenizer.files() | {
        "config.json": json_file(with_notes(config | settings, export.notes)),
        "model.safetensors": tensors_file(tensors),
    }


def _check_tagger(export: Export, architecture: Architecture) -> None:
    if export.module.crf:
        raise ValueError(
            f"This tagger ends in a CRF, which Transformers does not have. {_REMEDY}. That sets crf=False."
        )
    if not architecture.has_head(for_words=True):
        raise ValueError(
            f"This tagger's head has other layers than a {architecture.family.class_name}ForTokenClassification of "
            f"Transformers. {_REMEDY}."
        )


def encoder_files(export: Export) -> tuple[str, Files]:
    """The name of the class that loads the model, and all files of its folder."""
    architecture = architecture_of(export.module, for_words=export.for_words)
    if export.module.pool_start:
        raise ValueError(
            f"This Encoder has pool_start={export.module.pool_start}, but Sentence Transformers skips only a prompt "
            "that it knows as a text. Take the model from fnets.pretrained again, which keeps prompts as texts, or "
            "train it without pool_start."
        )
    if export.for_words:
        _check_tagger(export, architecture)
        loader = "AutoModelForTokenClassification"
        files = _transformers_files(export, architecture, with_head=True)
    elif export.labels and not export.prompts.text and architecture.has_head(for_words=False):
        loader = "AutoModelForSequenceClassification"
        files = _transformers_files(export, architecture, with_head=True)
    else:
        model_type: ModelType = "CrossEncoder" if export.notes.pairs else "SentenceTransformer"
        folder = _HIDDEN_ENCODER if export.labels else ""
        loader = model_type
        files = sentence_files(export, model_type, folder)
        encoder = _transformers_files(export, architecture, with_head=False)
        files |= {folder + name: contents for name, contents in encoder.items()}
    return loader, files | {"README.md": model_card(export, loader)}
