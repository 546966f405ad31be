"""A pretrained model as its authors run it, with its head and its settings."""

from typing import Any, NamedTuple

import jax
import numpy as np

from fnets._core import Ragged
from fnets.models._pretrained.encoder import Encoder
from fnets.models._pretrained.files import ModelFiles
from fnets.runtime import PathLike, Prompts, Tokenizer


class Published(NamedTuple):
    """`task` is the name of one of `fnets.tasks`, and `labels` and `options` are what it is made from.

    `word_options` are those of the input `Words`, for a tagger that `to_transformers` wrote.
    """

    module: Encoder
    params: Any
    tokenizer: Tokenizer
    prompts: Prompts | None
    task: str
    labels: list[str]
    options: dict[str, Any]
    word_options: dict[str, Any]


def read_published(source: PathLike, revision: str | None, max_length: int | None, pairs: bool | None) -> Published:
    files = ModelFiles(source, revision, whole=True)
    task, labels, head = files.head()
    fields = files.fields()
    fields |= files.tokens.reading(fields["positions"]) | head
    if max_length is not None:
        fields["max_length"] = max_length
    if pairs and not files.has_text_head:
        raise ValueError(
            f"{files.name} has no head for pairs, so it reads single texts. Leave pairs out, or train a head on pairs "
            "with Encoder.from_pretrained."
        )
    if pairs or (pairs is None and files.takes_pairs()):
        fields |= files.pair_fields()
    prompts = files.sentence.prompts(unused_id=fields["vocab_size"])
    if prompts is not None:
        fields["prompt_end_id"] = prompts.end_id
    module = Encoder(**fields, source=files.source, revision=revision, commit=files.commit)
    one_token = Ragged(np.zeros(1, np.int32), (np.arange(2, dtype=np.int32),))
    example = (one_token, one_token) if module.separators else one_token
    params = files.weights(jax.eval_shape(lambda: module.init(jax.random.key(0), example))["params"])
    options = {  # Each task takes those that it knows.
        "width": module.classes or min(module.width, module.truncate_dim or module.width),
        "similarity": files.sentence.similarity(),
        "mean": [0.0] * len(labels),
        "names": labels,
        "gives_logits": files.score_is_a_logit() and not module.sigmoid,
    }
    word_options: dict[str, Any] = {}
    if files.notes is not None:
        options = dict(files.notes.task_options) | options
        word_options = dict(files.notes.word_options)
    return Published(module, params, files.tokens.tokenizer, prompts, task, labels, options, word_options)
