"""A model that someone else trained, ready to run and to save."""

import warnings

import jax
import numpy as np

from fnets._engine._places import get_places
from fnets._files import PathLike
from fnets._inference._model import Model
from fnets._inference._predictor import TASKS, Predictor
from fnets._inference._tasks import Embed
from fnets._messages import show_all
from fnets._ragged import Ragged
from fnets.models import Encoder
from fnets.models._bert_files import BertFiles


def pretrained(source: PathLike, *, max_length: int | None = None, platform: str | None = None) -> Model:
    """A BERT or DistilBERT model from the Hugging Face Hub or a folder, as a `Model` that `save` can export.

    One that was fine-tuned to classify texts or to tag words keeps its head and its labels. Any other has the task
    "embed": `model.embed(texts)` follows its Sentence Transformers files, and without those takes the mean. To
    train a new head, give `fit` a `fnets.models.Encoder.from_pretrained(source)`.

    Args:
        source: a name such as "sentence-transformers/all-MiniLM-L6-v2", or a folder that Transformers saved.
        max_length: the most tokens to read at once, up to the model's positions. By default what its files say.
        platform: "cpu" or "gpu". By default an accelerator if there is one.
    """
    files = BertFiles(source, whole=True)
    kind, labels, head = files.head()
    fields = files.fields() | files.reading() | head
    if max_length is not None:
        fields["max_length"] = max_length
    module = Encoder(**fields, source=files.source)
    width = min(module.width, module.truncate_dim or module.width)
    task = Embed(labels, width) if kind == "embed" else TASKS[kind](labels)
    places, levels = get_places(platform=platform), 2 if kind == "tag" else 1
    probe = Ragged(np.zeros(1, np.int32), (np.arange(2, dtype=np.int32),) * levels)
    params = files.weights(jax.eval_shape(module.init, jax.random.key(0), probe)["params"])
    if files.unreachable:
        warnings.warn(
            f"The hub cannot be asked whether {files.name} has {show_all(list(files.unreachable), 4)}, so any settings "
            "there are left out; without modules.json, embeddings are a plain mean. Load it once with a network.",
            stacklevel=2,
        )
    return Model(params, files.tokenizer, module, Predictor.of_module(module, task, levels, places))
