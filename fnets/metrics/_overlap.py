"""BLEU and chrF: how many n-grams a generated text shares with its references."""

import collections
import re
from typing import Any, Self

import numpy as np

from fnets.metrics._base import Metric
from fnets.metrics._sequences import is_ordered, token_pairs
from fnets.runtime import UNSPACED, is_mostly_unspaced, is_ragged

Segment = tuple[str, list[str]]
"""A predicted text and its references."""

_WORD_ORDERS = 4
_CHARACTER_ORDERS = 6
_RECALL_WEIGHT = 4  # The square of chrF's beta.
_HAN = "[\u3400-\u4dbf\u4e00-\u9fff]"


def _references(label: Any) -> list[str] | None:
    """A label's reference texts, or None if the label is neither a text nor a list of texts."""
    if isinstance(label, str):
        return [label]
    if isinstance(label, list | tuple) and label and all(isinstance(text, str) for text in label):
        return list(label)
    return None


def _segments(who: str, predicted: Any, labels: Any) -> tuple[list[Segment], bool]:
    """The segments, and whether they came as texts. A sequence of tokens is joined with spaces."""
    if all(is_ordered(side) and not isinstance(side, str) and not is_ragged(side) for side in (predicted, labels)):
        predicted = list(predicted)
        labels = list(labels)
        references = list(filter(None, map(_references, labels)))
        if len(predicted) == len(labels) == len(references) and all(isinstance(text, str) for text in predicted):
            return list(zip(predicted, references, strict=True)), True
    pairs = token_pairs(who, predicted, labels)
    return [(" ".join(map(str, ours)), [" ".join(map(str, theirs))]) for ours, theirs in pairs], False


def _tokenizer_for(references: list[str]) -> str:
    """What sacreBLEU takes for their language. For Japanese and the like it would need a dictionary."""
    if not is_mostly_unspaced(references):
        return "13a"
    text = "".join(references)
    if 10 * len(re.findall(_HAN, text)) > 9 * len(re.findall(f"[{UNSPACED}]", text)):
        return "zh"
    return "char"


class BLEU(Metric):
    """Corpus BLEU from 0 to 100, by sacreBLEU.

    >>> round(BLEU().update(["The cat sat on a mat."], [["The cat sat on the mat.", "A cat sat."]]).read(), 1)
    48.9

    Args:
        tokenize: sacreBLEU's name for how texts are split, such as "none" for texts that are tokens already. By
            default the first references choose: "zh" for Chinese, "char" for other scripts without spaces, and
            otherwise "13a". Lists of tokens and ids are never split.
    """

    def __init__(self, tokenize: str | None = None) -> None:
        self.tokenize = tokenize
        self._chosen: str | None = None  # By the first references, if `tokenize` is None.
        self._settings = (tokenize,)
        self._totals = np.zeros((_WORD_ORDERS + 1, 2), np.int64)

    def count(self, predicted: Any, labels: Any) -> np.ndarray:
        """`[examples, 5, 2]`: the correct and the predicted n-grams of each order, then the two texts' lengths.

        Beside a predicted string, a label is a string or a list of several references. Otherwise each argument is a
        Ragged of ids or a list of lists of tokens, with one reference for each example.
        """
        import sacrebleu

        segments, are_texts = _segments("BLEU", predicted, labels)
        if are_texts and segments and self.tokenize is None and self._chosen is None:
            self._chosen = _tokenizer_for([text for _, references in segments for text in references])
        tokenize = (self.tokenize or self._chosen) if are_texts else "none"
        scorer = sacrebleu.BLEU(tokenize=tokenize, effective_order=True)  # That option changes no count.
        counts = np.zeros((len(segments), _WORD_ORDERS + 1, 2), np.int64)
        for row, (text, references) in zip(counts, segments, strict=True):
            score = scorer.sentence_score(text, references)
            row[:, 0] = [*score.counts, score.sys_len]
            row[:, 1] = [*score.totals, score.ref_len]
        return counts

    def merge(self, other: Self) -> Self:
        """Add the totals of another BLEU that splits its texts in the same way."""
        if isinstance(other, BLEU) and self._chosen and other._chosen and self._chosen != other._chosen:
            raise ValueError(
                f"BLEU.merge: one metric split its texts as {self._chosen!r}, and the other as {other._chosen!r}. "
                "Give both the same `tokenize`."
            )
        super().merge(other)
        self._chosen = self._chosen or other._chosen
        return self

    def reset(self) -> None:
        """Set the totals back to zero. Without `tokenize`, the next references choose anew how texts are split."""
        super().reset()
        self._chosen = None

    def read(self) -> float:
        """The score so far; 0 until some token is right and some prediction has four tokens."""
        import sacrebleu

        right, total = self._totals[:-1].T.tolist()
        ours, theirs = self._totals[-1].tolist()
        return float(sacrebleu.BLEU.compute_bleu(right, total, ours, theirs, smooth_method="exp").score)


def _character_ngrams(text: str) -> list[collections.Counter[str]]:
    text = "".join(text.split())
    orders = range(1, _CHARACTER_ORDERS + 1)
    return [collections.Counter(text[at : at + order] for at in range(len(text) - order + 1)) for order in orders]


def _shared_characters(ours: list[collections.Counter[str]], reference: str) -> np.ndarray:
    """`[orders, 3]`. As in sacreBLEU, an order that the reference is too short for counts nothing."""
    counts = np.zeros((_CHARACTER_ORDERS, 3), np.int64)
    for row, found, wanted in zip(counts, ours, _character_ngrams(reference), strict=True):
        if wanted:
            row[:] = (found & wanted).total(), found.total(), wanted.total()
    return counts


def _f_score(counts: np.ndarray) -> float:
    """From `[orders, 3]`. An order counts only if both the prediction and the reference have runs of that length."""
    has_runs = counts[:, 1:].all(1)
    right, found, wanted = counts[has_runs].T
    if not right.any():
        return 0.0
    precision = np.mean(right / found)
    recall = np.mean(right / wanted)
    return float(100 * (1 + _RECALL_WEIGHT) * precision * recall / (_RECALL_WEIGHT * precision + recall))


class ChrF(Metric):
    """Corpus chrF from 0 to 100: an F-score of runs of up to six characters. It equals sacreBLEU's, in any script.

    >>> round(ChrF().update(["The cat sat on a mat."], ["The cat sat on the mat."]).read(), 1)
    65.8
    """

    def __init__(self) -> None:
        self._totals = np.zeros((_CHARACTER_ORDERS, 3), np.int64)

    def count(self, predicted: Any, labels: Any) -> np.ndarray:
        """`[examples, 6, 3]`: the right, the predicted and the expected runs of each length, for the nearest reference.

        The arguments are those of `BLEU.count`.
        """
        counts = []
        for text, references in _segments("ChrF", predicted, labels)[0]:
            ours = _character_ngrams(text)
            counts.append(max((_shared_characters(ours, reference) for reference in references), key=_f_score))
        return np.array(counts, np.int64).reshape(-1, _CHARACTER_ORDERS, 3)

    def read(self) -> float:
        """The score so far; 0 until some character is right."""
        return _f_score(self._totals)
