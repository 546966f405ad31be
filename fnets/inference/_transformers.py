"""Writing a model as a folder for Transformers and Sentence Transformers."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from fnets._core import is_module, name_of_net
from fnets.inference._exported_encoder import files_of_encoder
from fnets.inference._model import Model
from fnets.runtime import LanguageOutput, PathLike, check_folder, describe, file_checksum, write_folder_atomically

_MANIFEST = "fnets_files.json"
_WHAT = "an unchanged export of fnets"


def _manifest(files: Mapping[str, bytes]) -> bytes:
    checksums = {name: hashlib.sha256(contents).hexdigest() for name, contents in sorted(files.items())}
    return json.dumps({"sha256": checksums}, indent=2).encode()


def _is_unchanged_export(folder: Path) -> bool:
    """Whether each file is as an export wrote it. Transformers saves a model that it trained under the same names."""
    try:
        checksums = dict(json.loads((folder / _MANIFEST).read_bytes())["sha256"])
    except (OSError, ValueError, LookupError, TypeError):
        return False
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    files = {name: path for name, path in paths.items() if path.is_symlink() or not path.is_dir()}
    del files[_MANIFEST]
    if not set(files) <= set(checksums):
        return False
    return all(path.is_file() and file_checksum(path) == checksums[name] for name, path in files.items())


def _files_of(model: Model) -> tuple[str, dict[str, bytes]]:
    """The name of the class that loads the model, and the contents of each file by its path in the folder."""
    from fnets.models import (  # It imports Flax, which a loaded model does without.
        Encoder,
        LanguageModel,
        language_files,
    )

    if type(model.module) is Encoder:
        return files_of_encoder(model)
    if type(model.module) is LanguageModel and isinstance(model.task_spec, LanguageOutput):
        return language_files(model.module, model.params, model.task_spec)
    net = name_of_net(model.module) if is_module(model.module) else "not one of fnets.models"
    raise ValueError(
        f"Transformers has an equal only for a pretrained model, but this model's net is {net}. Train "
        "an Encoder or a LanguageModel of fnets.models, from from_pretrained(name), or ship this model with fnets.save."
    )


def to_transformers(model: Model, folder: PathLike) -> str:
    """Write a pretrained or fine-tuned model as a folder that Transformers or Sentence Transformers loads.

    The folder has the weights, the tokenizer, the labels, the pooling and the prompts, and no code. The class that is
    named gives the model's scores to 1e-4, and `fnets.pretrained` reads the folder back. Neither library is needed
    here, nor are the files that the model was trained from.

    - "AutoModelForSequenceClassification" and "AutoModelForTokenClassification" are for a published head, and for one
      that was trained with `transformers_head=True`. `pipeline` loads these too, and `CrossEncoder` those of pairs.
    - "SentenceTransformer" is for a model that embeds. It is also for any other head on single texts, such as the
      default head, and `encode` then gives the probabilities or the numbers. "CrossEncoder" is for such a head on
      pairs. Transformers has no class with these heads, and does not load their folders.
    - "AutoModelForCausalLM" and, for T5, "AutoModelForSeq2SeqLM" are for a language model. Its folder has the chat
      template and the options of generating, but no seed. Transformers takes any special token's spelling in a text
      for that token.
    - What has no equal is refused, with the remedy: a CRF, thresholds, a minimum confidence, or a task of your own.

    Args:
        model: what `fit`, `load` or `pretrained` returned.
        folder: a new or an empty folder, or an earlier export in which nothing was changed or added. It appears whole
            or not at all.

    Returns:
        The name of the class that loads the folder. The README.md in it has a program that does so.
    """
    if isinstance(model, str | os.PathLike):
        raise TypeError("to_transformers takes a model first and the folder second. Open an artifact with fnets.load.")
    if not isinstance(model, Model):
        raise TypeError(
            f"to_transformers takes what fit, load or pretrained returns, but got {describe(model)}. For an estimator "
            "of fnets.sklearn, pass estimator.model_."
        )
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"to_transformers takes the path of a folder second, but got {describe(folder)}.")
    check_folder(folder, _is_unchanged_export, _WHAT)
    loader, files = _files_of(model)
    with write_folder_atomically(folder, _is_unchanged_export, _WHAT) as draft:
        for name, contents in (files | {_MANIFEST: _manifest(files)}).items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(contents)
    return loader
