"""Splitting a raw text as a tagger's training words were split, where that differs from `word_offsets`.

A rule is about a gap: a place beside a punctuation mark, written as a bar between the kinds of character around it.
"a" stands for letters, "0" for digits, and "A" for a single capital before a period or any capital after one. So
"a|-a" is the gap before the hyphen of "well-known", and "A|." the gap in the initial "J.".
"""

import collections
import dataclasses
import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from fnets.runtime.limits import check_text
from fnets.runtime.words import CLITIC, word_offsets

Offsets = list[tuple[int, int]]

_MARKS = frozenset(string.punctuation)
_ALPHANUMERIC = frozenset("aA0")
_GAP_CHARACTERS = _MARKS | _ALPHANUMERIC
_CHUNK = re.compile(r"\S+")
_CAPITAL = re.compile(r"(?<!\w)[A-Z](?=\.)|(?<=\.)[A-Z]")
_LAST_PERIOD = "|.end"  # The gap before the period that ends a text.
_AFTER_AN_APOSTROPHE = frozenset(["t", "s", "d", "m", "re", "ve", "ll"])
_LONGEST_CACHED_CHUNK = 40
_MOST_SENTENCES = 50_000  # To learn from.
# Two words in a row may have had a space between them, so they say less about a gap than a word that holds it.
_LEAST_APART = 5
_APART_FOR_EACH_JOINED = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Splitting:
    """How a text is split into words.

    Attributes:
        whole: words that stay in one piece, such as "Mr.".
        joined: gaps at which a word goes on.
        apart: gaps at which a word ends.
        clitics: whether English endings such as "n't" are words.
    """

    whole: frozenset[str] = frozenset()
    joined: frozenset[str] = frozenset()
    apart: frozenset[str] = frozenset()
    clitics: bool = True

    @classmethod
    def learn(cls, examples: Iterable[Any], min_count: int = 2) -> Self:
        """From the examples that are lists of words. A word or a rule is kept only if `min_count` of them show it."""
        lists = (words for words in examples if not isinstance(words, str))
        sentences = [list(map(str, words)) for words in itertools.islice(lists, _MOST_SENTENCES)]
        clitics = _has_clitics(sentences, min_count)
        joined, apart = _gap_rules(sentences, clitics, min_count)
        rules = cls(joined=joined, apart=apart, clitics=clitics)
        return dataclasses.replace(rules, whole=rules._whole_words(sentences, min_count))

    def grown(self, examples: Iterable[Any], min_count: int = 2) -> Self:
        """With the words and the rules of these examples too."""
        new = self.learn(examples, min_count)
        return dataclasses.replace(
            self,
            whole=self.whole | new.whole,
            joined=self.joined | new.joined,
            apart=self.apart | new.apart,
            clitics=self.clitics and new.clitics,
        )

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        whole, joined, apart = (frozenset(stored.get(key, ())) for key in ("whole", "joined", "apart"))
        return cls(whole, joined, apart, stored.get("clitics", True))

    def to_json(self) -> dict[str, Any]:
        """Empty if it splits as `word_offsets` does."""
        stored: dict[str, Any] = {}
        for key in ("whole", "joined", "apart"):
            if getattr(self, key):
                stored[key] = sorted(getattr(self, key))
        if not self.clitics:
            stored["clitics"] = False
        return stored

    def offsets(self, text: str) -> Offsets:
        """The start and the end, in characters, of each word."""
        check_text(text)
        last = len(text.rstrip())
        found = []
        for match in _CHUNK.finditer(text):
            chunk = match[0]
            start, end = match.span()
            if chunk.isascii() and chunk.isalnum():
                found.append((start, end))
                continue
            split = _cached_words if len(chunk) <= _LONGEST_CACHED_CHUNK else Splitting._words
            found += [(start + first, start + after) for first, after in split(self, chunk, end == last)]
        return found

    def _words(self, chunk: str, ends_the_text: bool) -> Offsets:
        """The words of a text without white space. A text's last period ends its sentence, even after "Corp"."""
        if ends_the_text and chunk.endswith(".") and _LAST_PERIOD not in self.joined:
            period = word_offsets(chunk)[-1]
            if chunk[period[0] :] == ".":
                return [*self._words(chunk[:-1], False), period]
        return self._merged(chunk, self._pieces(chunk))

    def _pieces(self, chunk: str) -> Offsets:
        """The words by the rules alone."""
        usual = word_offsets(chunk)
        shape = _shape(chunk)
        starts = {start for start, _ in usual}
        ends = {end for _, end in usual}
        clitics = [(start, end) for start, end in usual if start in ends and _is_clitic(chunk[start:end])]
        fixed: set[int] = set()
        for start, end in clitics:
            if self.clitics:
                fixed.update(range(start, end))
            else:
                starts.discard(start)
                ends.discard(start)
        for at in range(1, len(chunk)):
            if at in fixed or not _is_gap(shape, at):
                continue
            gap = _gap(shape, at)
            if gap in self.joined:
                starts.discard(at)
                ends.discard(at)
            elif gap in self.apart:
                starts.add(at)
                ends.add(at)
        return list(zip(sorted(starts), sorted(ends), strict=True))

    @functools.cached_property
    def _beginnings(self) -> frozenset[str]:
        return frozenset(word[:length] for word in self.whole for length in range(1, len(word) + 1))

    def _merged(self, chunk: str, pieces: Offsets) -> Offsets:
        """From the left, the longest run of pieces that is one of the `whole` words becomes one."""
        words = []
        first = 0
        while first < len(pieces):
            start = pieces[first][0]
            last = first
            for later in range(first + 1, len(pieces)):
                word = chunk[start : pieces[later][1]]
                if word not in self._beginnings:
                    break
                if word in self.whole:
                    last = later
            words.append((start, pieces[last][1]))
            first = last + 1
        return words

    def _whole_words(self, sentences: Sequence[list[str]], min_count: int) -> frozenset[str]:
        """The words that the rules would split, and that are found more often whole than in those pieces."""
        counts = collections.Counter(word for words in sentences for word in set(words))
        by_pieces = {}
        for word, count in counts.items():
            if count < min_count or (word.isascii() and word.isalnum()) or word.split() != [word]:
                continue
            pieces = tuple(word[start:end] for start, end in self._pieces(word))
            if len(pieces) > 1:
                by_pieces[pieces] = word
        lengths = collections.defaultdict(set)
        for pieces in by_pieces:
            lengths[pieces[0]].add(len(pieces))
        in_pieces: collections.Counter[tuple[str, ...]] = collections.Counter()
        for words in sentences:
            inner = words[:-1] if _ends_with_period(words) else words
            runs = set()
            for at, word in enumerate(inner):
                for length in lengths.get(word, ()):
                    runs.add(tuple(inner[at : at + length]))
            in_pieces.update(runs.intersection(by_pieces))
        return frozenset(word for pieces, word in by_pieces.items() if counts[word] > in_pieces[pieces])


_cached_words = functools.lru_cache(maxsize=16_384)(Splitting._words)


def _ends_with_period(words: list[str]) -> bool:
    return words[-1:] == ["."]


def _is_clitic(word: str) -> bool:
    found = CLITIC.search("a" + word)
    return found is not None and found.start() == 1


def _has_clitics(sentences: Sequence[list[str]], min_count: int) -> bool:
    """False if more sentences have "don't", or "don", "'" and "t", than have "do" and "n't"."""
    alone = 0
    otherwise = 0
    for words in sentences:
        with_apostrophe = [at for at, word in enumerate(words) if "'" in word or "’" in word]
        if any(_is_clitic(words[at]) for at in with_apostrophe):
            alone += 1
        elif any(_hides_a_clitic(words, at) for at in with_apostrophe):
            otherwise += 1
    return otherwise < min_count or otherwise <= alone


def _hides_a_clitic(words: list[str], at: int) -> bool:
    if len(words[at]) > 1:
        return CLITIC.search(words[at]) is not None
    return at + 1 < len(words) and words[at + 1] in _AFTER_AN_APOSTROPHE


def _kind(character: str) -> str:
    if character.isdigit():
        return "0"
    if unicodedata.category(character)[0] in "LM":
        return "a"
    if character == "’":
        return "'"
    return character


def _shape(word: str) -> str:
    """The kind of each character."""
    kinds = list(map(_kind, word))
    for capital in _CAPITAL.finditer(word):
        kinds[capital.start()] = "A"
    return "".join(kinds)


def _is_gap(shape: str, at: int) -> bool:
    beside = set(shape[at - 1 : at + 1])
    return beside <= _GAP_CHARACTERS and not beside <= _ALPHANUMERIC


def _gap(shape: str, at: int) -> str:
    """The name of the gap before `shape[at]`. It shows if a single mark has letters or digits on both sides."""
    left = shape[at - 1]
    right = shape[at]
    if left in _MARKS and right in _MARKS:
        return f"{left}|{right}"
    if left in _MARKS and at >= 2 and shape[at - 2] in _ALPHANUMERIC:
        left = shape[at - 2] + left
    if right in _MARKS and shape[at + 1 : at + 2] in _ALPHANUMERIC:
        right += shape[at + 1]
    return f"{left}|{right}"


def _gaps_inside(shape: str) -> set[str]:
    return {_gap(shape, at) for at in range(1, len(shape)) if _is_gap(shape, at)}


def _gaps_between(shapes: list[str]) -> Iterator[str]:
    """The gaps that the ends of these words would be, wherever the raw text had its spaces."""
    for at in range(1, len(shapes)):
        left = shapes[at - 1]
        right = shapes[at]
        if not _is_gap(left[-1] + right[0], 1):
            continue
        befores = ["", *shapes[max(at - 2, 0) : at - 1]]
        afters = ["", *shapes[at + 1 : at + 2]]
        for before, after in itertools.product(befores, afters):
            yield _gap(before + left + right + after, len(before + left))


def _gap_rules(sentences: Sequence[list[str]], clitics: bool, min_count: int) -> tuple[frozenset[str], frozenset[str]]:
    """The gaps that these sentences join where `word_offsets` splits, and those that they split where it joins."""

    @functools.cache
    def shape_of(word: str) -> str:
        has_no_gaps = not word or (clitics and _is_clitic(word))
        if has_no_gaps:
            return " "
        return _shape(word)

    gaps_inside = functools.cache(_gaps_inside)
    inside: collections.Counter[str] = collections.Counter()
    between: collections.Counter[str] = collections.Counter()
    for words in sentences:
        shapes = list(map(shape_of, words))
        inside.update(set[str]().union(*map(gaps_inside, shapes)))
        if _ends_with_period(words):
            shapes.append("A")  # In a raw text, the next sentence's capital follows.
        between.update(set(_gaps_between(shapes)))
    joined = [gap for gap, count in inside.items() if count >= min_count and count > between[gap]]
    # After a mark there is usually a space. So a word that goes on before the mark in "a.a" goes on after it too.
    joined += [f"{gap[0]}{gap[2]}|{gap[3]}" for gap in joined if len(gap) == 4 and gap[1] == "|"]
    least = max(_LEAST_APART, min_count)
    apart = [gap for gap, count in between.items() if count >= max(least, _APART_FOR_EACH_JOINED * inside[gap])]
    apart = [gap for gap in apart if gap not in joined and not _is_usually_split(gap)]
    joined = list(filter(_is_usually_split, joined))
    last_words = [words[-1] for words in sentences if words and words[-1].endswith(".")]
    attached = len(last_words) - last_words.count(".")
    if attached >= min_count and attached > last_words.count("."):
        joined.append(_LAST_PERIOD)
    return frozenset(joined), frozenset(apart)


def _is_usually_split(gap: str) -> bool:
    """Whether `word_offsets` ends a word there. Its name is an example of the gap."""
    if gap[0] in _ALPHANUMERIC and gap[1] in _MARKS and gap[2:3] == "|":
        at = 2
    else:
        at = 1
    example = gap[:at] + gap[at + 1 :]
    return any(end == at for _, end in word_offsets(example))
