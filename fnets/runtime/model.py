"""A model from raw values to answers: inputs, a backend and an output."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from fnets.runtime.columns import UNNAMED, Columns
from fnets.runtime.encoding import (
    encode_examples,
    listed_examples,
    only_input_in,
    probes_of,
    unknown_inputs,
    warn_of_guesses,
    with_prompt,
)
from fnets.runtime.inputs import INPUTS, IS_CUT, Ids, Input, LanguageInput, Mark, Text, Words, collecting_marks
from fnets.runtime.joining import join_columns
from fnets.runtime.long_texts import run_in_windows
from fnets.runtime.messages import show, warn_the_caller
from fnets.runtime.outputs import LanguageOutput, Output, ScoredSpan, Span, refuse_not_finite
from fnets.runtime.queries import Query
from fnets.runtime.ragged import is_ragged, map_scores
from fnets.runtime.ranking import Ranked, ranking_query
from fnets.runtime.tokenizing import Tokenizer, check_texts

Backend = Callable[[tuple[Any, ...]], Any]
"""From the arrays and Raggeds of `join_columns`, with at least one example, to the scores in NumPy."""


class HostModel:
    """A model from raw values to answers, over any backend. `fnets.Model` is the subclass whose backend is JAX.

    Args:
        inputs: for each input by name, how its raw values are encoded.
        backend: a function from a tuple of the encoded inputs to the scores.
        output: how the scores become answers.
        columns: the names of the training table's columns, which are preferred in other tables.
    """

    def __init__(
        self, inputs: Mapping[str, Input], backend: Backend, output: Output, columns: Columns = UNNAMED
    ) -> None:
        self.inputs = dict(inputs)
        self.backend = backend
        self.output = output
        self.columns = columns

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer of the first text input, or None."""
        for one in self.inputs.values():
            tokenizer = getattr(one, "tokenizer", None)
            if tokenizer:
                return tokenizer
        return None

    @property
    def labels(self) -> list[str]:
        """The label names, in the order of the columns of `probabilities`."""
        return list(self.output.labels)

    @property
    def task(self) -> str:
        """The name of the model's task, such as "classify", "multilabel", "tag" or "embed"."""
        return self.output.name

    def encode(self, texts: Any, *, first: int = 0) -> tuple[Any, ...]:
        """Each input's array or Ragged, on the host. Messages count the examples from `first`.

        A model of several inputs takes a table or a dict of columns, or a list of dicts or of tuples.
        """
        return encode_examples(self.inputs, self._values_in(texts), first)

    @property
    def _trained_on(self) -> Sequence[str]:
        """The columns that its only input was read from, where they are known."""
        if self.columns.series is not None:  # A series has a row or a column for each frame.
            return ()
        return self.columns.text

    def _values_in(self, examples: Any) -> Any:
        if len(self.inputs) > 1:
            return examples
        return only_input_in(examples, self._trained_on)

    def run(self, encoded: tuple[Any, ...], requests: np.ndarray | None = None) -> Any:
        """The unchecked scores of encoded examples: an array `[examples, ...]`, a Ragged, or a dict of such values.

        A model that generates follows its own options, or the `requests` of a `Query`.
        """
        if requests is None:
            requests = self.output.requests(encoded, 0)
        if requests is not None:
            return self._run_requests(encoded, requests)
        run = functools.partial(self._run_on, self.backend)
        return self.output.restored(run_in_windows(run, self.inputs, self.output, encoded))

    def _run_requests(self, encoded: tuple[Any, ...], requests: np.ndarray) -> Any:
        raise ValueError("This model's backend runs only the search that was saved. Leave the options out.")

    def _run_on(self, backend: Backend, encoded: tuple[Any, ...]) -> Any:
        if len(encoded) > 1 and len(set(map(len, encoded))) > 1:
            sizes = ", ".join(f"{show(name)} has {len(x):,}" for name, x in zip(self.inputs, encoded, strict=True))
            raise ValueError(f"The inputs must have the same number of examples, but {sizes}.")
        if len(encoded[0]):
            return backend(join_columns(self.inputs, encoded))
        return map_scores(lambda x: x[np.arange(0)], backend(probes_of(self.inputs)[-1]))

    def checked_run(self, encoded: tuple[Any, ...], *, first: int = 0) -> Any:
        """Like `run`, but NaN or infinity in the scores is an error."""
        scores = self.run(encoded)
        self._refuse_not_finite(scores, first)
        return scores

    def _refuse_not_finite(self, scores: Any, first: int) -> None:
        if isinstance(scores, np.ndarray) and self.output.has_built_in_scores:
            refuse_not_finite(scores, first)

    def scores(self, texts: Any, *, first: int = 0, prompt: str | None = None) -> Any:
        """The scores of raw examples, from `encode`, `run` and `review`.

        It warns of values that the model can only guess at or cuts short, and refuses NaN. `prompt` is as for `embed`.
        """
        encoded = encode_examples(with_prompt(self.inputs, prompt), self._values_in(texts), first)
        scores = self.run(encoded, self.output.requests(encoded, first))
        self.review(encoded, scores, first)
        return scores

    def review(self, encoded: tuple[Any, ...], scores: Any, first: int = 0) -> None:
        """Refuse NaN among the scores of `run`, and warn of answers that are guesses or were cut off."""
        self._refuse_not_finite(scores, first)
        warn_of_guesses(self.inputs, encoded, first)
        self.output.warn_of_inputs(encoded, first)
        self.output.warn(scores, first)

    def _answer(self, query: Query, *, warn: bool) -> Any:
        answer = query.finish(self.run(query.encoded, query.requests))
        if warn:
            for mark in query.marks:
                warn_the_caller(mark.message)
        return answer

    def records(self, examples: Any, *, first: int = 0, warn: bool = False, **options: Any) -> list[dict[str, Any]]:
        """For each example, the dict that `fnets predict --json` prints: its answer, any probabilities, and marks.

        `input_is_cut` says whether the example was longer than the model reads. `input_is_unknown` is there, and true,
        if the model knows none of its words or too few of its characters, so that the answer is a guess. Where
        a model reads categories, `unknown` lists the inputs whose category is new to it. A generated answer has a
        `finish_reason`: the "end" token, a "stop" string, or its "length".

        Args:
            first: the number from which messages count the examples.
            warn: also give the warnings of `predict`, which say what the marks say.
            options: the options of `generate`.
        """
        model = self.with_generation(**options) if options else self
        return self._answer(model.records_query(examples, first=first), warn=warn)

    def records_query(self, examples: Any, *, first: int = 0, prompt: str | None = None) -> Query:
        """The encoded examples, and the function that turns their scores into `records`.

        A server runs the examples of several such queries in one batch. `prompt` is as for `embed`.
        """
        examples = listed_examples(self.inputs, self._values_in(examples))
        with collecting_marks() as marks:
            encoded = encode_examples(with_prompt(self.inputs, prompt), examples, first)

        def finish(scores: Any) -> list[dict[str, Any]]:
            with collecting_marks(marks):
                self.review(encoded, scores, first)
            return self._marked(self.output.records(list(examples), scores), encoded, marks)

        return Query(encoded, marks, finish, self.output.requests(encoded, first))

    def _marked(
        self, records: list[dict[str, Any]], encoded: tuple[Any, ...], marks: list[Mark]
    ) -> list[dict[str, Any]]:
        records = [record | {IS_CUT: False} for record in records]
        names = list(self.inputs)
        if len(names) == 1 and len(self._trained_on) == 1:  # The user knows the only input by its column's name.
            names = list(self._trained_on)
        unknown = unknown_inputs(dict(zip(names, self.inputs.values(), strict=True)), encoded)
        if unknown is not None:
            for record, inputs in zip(records, unknown, strict=False):
                record["unknown"] = inputs
        for mark in marks:
            for example in mark.examples:
                records[example][mark.name] = True
        return records

    def probabilities(self, texts: Iterable[Any]) -> np.ndarray:
        """float32 `[texts, labels]`, with the columns in the order of `labels`."""
        self._expect("probabilities")
        return self.scores(texts)

    def predict(self, texts: Iterable[Any]) -> list[Any]:
        """For each text its label, or a list of labels if the model was trained on several labels for a text.

        A model that regresses gives floats, or a list of them for several targets, and one that generates or
        transcribes gives strings. A model of several inputs takes a table or a dict of columns, or a dict or a tuple
        for each example. A model that abstains gives None.

        A tagger gives a tag for each word. It takes lists of words, or raw texts, which it splits as its training words
        were split; `records` has the words beside the tags.
        """
        return self._expect("predict").decode(self.scores(texts))

    def generate(
        self,
        prompts: Iterable[Any],
        *,
        max_tokens: int | None = None,
        beam: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | Sequence[int] | None = None,
        repetition_penalty: float | None = None,
        special_tokens: bool | None = None,
    ) -> list[str]:
        """For each prompt the new text, without the prompt. An option that is left out is the model's.

        `records` takes the same options, and says why each answer stopped.

        Args:
            prompts: texts of any lengths. For a language model, each may also be a list of messages such as
                `{"role": "user", "content": "Hello."}`, which goes through the model's chat template.
            max_tokens: the most tokens in an answer, with its end token. An answer also ends with the model's context.
            beam: search with so many hypotheses. 1 takes one token at a time.
            temperature: sample, from the logits divided by this. 0 never samples, even if the model usually does.
            top_k: sample among so many of the likeliest tokens. 0 keeps all.
            top_p: sample among the fewest of the likeliest tokens whose probabilities add up to this.
            stop: a string, or several, before the first of which an answer ends.
            seed: for sampling. With a list that has a seed for each prompt, an answer does not depend on the other
                prompts. A single seed is combined with each prompt's number. Without one, each call draws anew.
            repetition_penalty: for a language model, above 1 makes each token less likely that has occurred before.
            special_tokens: for a language model, read a spelling such as `<extra_id_0>` as that special token, and
                spell out any special tokens of the answer. Never use it on texts from strangers.
        """
        model = self.with_generation(
            max_tokens=max_tokens,
            beam=beam,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            stop=stop,
            seed=seed,
            repetition_penalty=repetition_penalty,
            special_tokens=special_tokens,
        )
        return model.predict(prompts)

    def with_generation(self, **options: Any) -> Self:
        """A copy of the model with new defaults for the options of `generate`.

        `predict`, `evaluate` and `save` follow these defaults.
        """
        output = self._expect("generate").with_generation(options)
        inputs = self.inputs
        if isinstance(output, LanguageOutput):
            inputs = dict.fromkeys(inputs, output.input)
        return self._with_parts(inputs, output)

    def _with_parts(self, inputs: dict[str, Input], output: Any) -> Self:
        model = copy.copy(self)
        model.inputs = inputs
        model.output = output
        return model

    def log_likelihood(
        self,
        prompts: Iterable[Any],
        continuations: Iterable[str | Sequence[str]],
        *,
        end: bool = False,
        special_tokens: bool | None = None,
    ) -> list[Any]:
        """For each prompt, the natural log-probability of its continuation, summed over the continuation's tokens.

        A prompt may have a list of continuations, and then gets a list of sums. The prompt is computed only once. The
        prompt and the continuation are tokenized separately, so a space between them goes at the continuation's start.

        Args:
            prompts, special_tokens: as for `generate`.
            end: also count the end token after each continuation, as training does.
        """
        self._expect("log_likelihood")
        output = self._expect("generate").with_generation({"special_tokens": special_tokens})
        return self._answer(output.likelihood_query(self._values_in(prompts), continuations, end=end), warn=False)

    def top_k(self, texts: Iterable[Any], k: int) -> list[list[tuple[str, float]]]:
        """For each text, its `k` likeliest labels with their probabilities, the best first."""
        return self._expect("top_k").top_k(self.scores(texts), k)

    @property
    def thresholds(self) -> dict[str, float]:
        """For each label that has a threshold, set or fitted, the probability above which the label is given."""
        return dict(getattr(self.output, "thresholds", {}))

    def n_best(self, texts: Iterable[Any]) -> list[list[tuple[str, float]]]:
        """For each text, the answers that a generating model's search kept, with their scores, the best first."""
        return self._expect("n_best").n_best(self.scores(texts))

    def rank(
        self, query: str, passages: Iterable[str], *, top: int | None = None, label: str | None = None
    ) -> list[Ranked]:
        """The passages as `(index, score, text)`, the best for the query first.

        A model of pairs scores the query with each passage. A model that embeds gives their cosine or, if it is
        pretrained, follows the prompts for queries and documents and the similarity that its files name.

        Args:
            top: keep only this many passages.
            label: for a model that classifies pairs, the label whose probability is the score. With two labels such as
                0 and 1, or "no" and "yes", the default is 1 or "yes".
        """
        return self._answer(ranking_query(self, query, passages, top, label), warn=True)

    def spans(self, texts: Iterable[Any]) -> list[list[Span]] | list[list[ScoredSpan]]:
        """For each text, a tagger's spans as `(type, start, end, text)`, with the offsets in characters.

        A list of words counts as those words with a space between each two. Spans of frames count frames. The
        model from `with_span_confidence` adds a `confidence` to each.
        """
        output = self._expect("spans")
        texts = self._values_in(texts)
        check_texts(texts)
        if isinstance(self.inputs.get(Ids.default_name), Ids) or is_ragged(texts):
            raise TypeError("Spans lie in texts, and ids have no characters to count. Call predict, for the tags.")
        texts = listed_examples(self.inputs, texts)
        if output.confidence:
            return output.scored_spans(texts, self.scores(texts))
        return list(map(output.spans, texts, self.predict(texts)))

    def embed(self, texts: Iterable[Any], *, prompt: str | None = None) -> np.ndarray:
        """float32 `[texts, width]`, from a model that embeds or was trained to match.

        Args:
            prompt: "query", "document", or the name of another of a pretrained model's prompts, to put before each
                text in place of any default one. A model without prompts takes the first two, and adds nothing.
        """
        self._expect("embed")
        return self.scores(texts, prompt=prompt)

    def _expect(self, method: str) -> Any:
        """The output, if it gives the answer to this method."""
        if method not in self.output.methods:
            instead = " or ".join(self.output.methods[:2])
            raise TypeError(f"This model's task is {self.task!r}, so it has no answer to {method}. Call {instead}.")
        return self.output


def reading_of(model: HostModel) -> Columns:
    """How a file is read for this model.

    It names no kind for a single text, and no task if the model has labels, since the cells tell more than a name.
    """
    kinds = tuple(one.name for one in model.inputs.values())
    is_plain = len(kinds) == 1 and INPUTS[kinds[0]] in (Text, Words, Ids, LanguageInput) and not model.columns.kinds
    names = tuple(model.inputs) if len(kinds) > 1 else model.columns.text
    return Columns(
        text=names,
        label=model.columns.label,
        kinds=() if is_plain else kinds,
        task=None if model.labels else model.task,
        model_task=type(model.output),
        model_labels=tuple(model.labels),
        series=model.columns.series,
        notations=tuple(one.notation for one in model.inputs.values()),
    )
