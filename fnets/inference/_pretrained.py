"""A published encoder or language model as a `Model`."""

import dataclasses
from typing import Any

from fnets._engine import choose_places
from fnets._examples import PAIR_NAMES
from fnets.inference._model import Model, recipe_of, untrained_model
from fnets.runtime import Input, PathLike, Text, Words
from fnets.tasks import TASKS, LanguageTask, Task, make_task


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


def _language_model(source: PathLike, revision: str | None, max_length: int | None, places: list[Any]) -> Model:
    from fnets.models import LanguageFiles, LanguageModel

    module = LanguageModel.from_pretrained(source, revision=revision, max_length=max_length)
    files = LanguageFiles(source, module.commit)
    task = LanguageTask(**files.task_arguments(module))
    model = untrained_model(module, {task.input.default_name: task.input}, task, places)
    return dataclasses.replace(model, params=files.weights(module))


def pretrained(
    source: PathLike,
    *,
    revision: str | None = None,
    pairs: bool | None = None,
    max_length: int | None = None,
    platform: str | None = None,
    devices: int | list[Any] | None = None,
) -> Model:
    """An encoder or a language model from the Hugging Face Hub or a folder, as a `Model` that `save` can export.

    A language model may be a GPT-2, Llama, Mistral, Qwen2, Qwen3 or T5. It has the task "generate", and answers
    `generate` and `log_likelihood`. docs/language-models.md says which of its settings are applied or refused. To tune
    it, give `fit` a `fnets.models.LanguageModel.from_pretrained(source)`.

    An encoder may be a BERT, DistilBERT, RoBERTa, XLM-R, MPNet or ModernBERT. If it was fine-tuned to classify, to
    score or to tag, it keeps its head and its labels. Otherwise it has the task "embed": `model.embed(texts)` follows
    its Sentence Transformers files, and without those files takes the mean. To train it, give `fit` a
    `fnets.models.Encoder.from_pretrained(source)`.

    It reads an encoder's files as Sentence Transformers 6.3 and Transformers 5.27 do. An artifact keeps the settings.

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
        devices: how many, or a list from `get_places`. By default all, for large requests. A language model runs on
            the first.
    """
    from fnets.models import is_language_model, read_published  # It imports Flax, which a loaded model does without.

    places = choose_places(devices, platform)
    if is_language_model(source, revision):
        if pairs:
            raise ValueError("A language model reads one prompt, and no pairs. Leave pairs out.")
        return _language_model(source, revision, max_length, places)
    found = read_published(source, revision, max_length, pairs)
    task = make_task(TASKS[found.task], found.labels, found.options)
    model = untrained_model(found.module, _inputs(found, task), task, places)
    return dataclasses.replace(model, params=found.params)
