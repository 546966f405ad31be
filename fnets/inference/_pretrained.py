"""A published encoder as a `Model`."""

import dataclasses
from typing import Any

from fnets._engine import choose_places
from fnets._examples import PAIR_NAMES
from fnets.inference._model import Model, recipe_of, untrained_model
from fnets.runtime import Input, PathLike, Text, Words
from fnets.tasks import TASKS, Task, make_task


def _inputs(found: Any, task: Task) -> dict[str, Input]:
    """The inputs of a published model. In a pair, only the first text gets the prompt."""
    limits = recipe_of(found.module).reading_limits()
    if task.per_token and found.word_options:
        return {Words.default_name: Words(found.tokenizer, **limits, **found.word_options)}
    if task.per_token:
        return {Words.default_name: Words.learn((), tokenizer=found.tokenizer, limits=limits)}
    first = Text(found.tokenizer, prompts=found.prompts, **limits)
    if not found.module.separators:
        return {Text.default_name: first}
    return dict(zip(PAIR_NAMES, (first, Text(found.tokenizer, **limits)), strict=True))


def pretrained(
    source: PathLike,
    *,
    revision: str | None = None,
    pairs: bool | None = None,
    max_length: int | None = None,
    platform: str | None = None,
    devices: int | list[Any] | None = None,
) -> Model:
    """An encoder from the Hugging Face Hub or a folder, as a `Model` that `save` can export.

    It may be a BERT, DistilBERT, RoBERTa, XLM-R, MPNet or ModernBERT. One that was fine-tuned to classify, to score or
    to tag keeps its head and its labels. Any other has the task "embed": `model.embed(texts)` follows its Sentence
    Transformers files, and without those takes the mean. To train it, give `fit` a
    `fnets.models.Encoder.from_pretrained(source)`.

    It reads a model's files as Sentence Transformers 6.3 and Transformers 5.27 do, and an artifact keeps the settings.

    - It applies the length limit and the side of truncation, lower-casing and the tokenizer's other options, added
      tokens, token types, prompts, pooling by the mean or `[CLS]`, Normalize, `truncate_dim`, `similarity_fn_name`,
      and the sigmoid on a single score, which applies unless the files name another activation or a regression.
    - It refuses, by name, other steps such as Dense, other pooling, `model_args` that choose other weights, custom
      code, adapters, quantized weights, `pytorch_model.bin`, relative positions in BERT, scaled rotary positions,
      tokenizers that need MeCab, special tokens in another layout, separate length limits for queries and documents,
      and an activation of a score other than a sigmoid.
    - It leaves out the head of a masked language model, and the model then embeds. Any other head, such as one that
      answers questions, is refused.
    - A folder from `fnets.export.to_transformers` comes back with its head, even if that is a step Dense.

    Args:
        source: a name such as "sentence-transformers/all-MiniLM-L6-v2", or a folder that Transformers saved.
        revision: the commit, tag or branch to download. All files come from one commit, which an artifact records.
        pairs: whether its head reads pairs of texts, as the inputs "text_a" and "text_b". By default its files tell.
        max_length: the most tokens to read at once, up to the model's positions. By default what its files say.
        platform: "cpu" or "gpu". By default an accelerator if there is one.
        devices: how many, or a list from `get_places`. By default all, for large requests.
    """
    from fnets.models import read_published  # It imports Flax, which a loaded model does without.

    places = choose_places(devices, platform)
    found = read_published(source, revision, max_length, pairs)
    task = make_task(TASKS[found.task], found.labels, found.options)
    return dataclasses.replace(untrained_model(found.module, _inputs(found, task), task, places), params=found.params)
