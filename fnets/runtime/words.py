"""Finding the words of a raw text, for tags and spans."""

import itertools
import re
import unicodedata
from collections.abc import Sequence

from fnets.runtime.limits import check_text
from fnets.runtime.messages import show

# Scripts that are written without spaces: Thai, Lao, Myanmar, Khmer, kana and Han.
UNSPACED = (
    "\u0e01-\u0e4f\u0e81-\u0ecf\u1000-\u103f\u1780-\u17d3\u3005-\u3007\u3041-\u30ff\u31f0-\u31ff"
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)
# A Thai consonant goes with the vowels that are written before and after it.
THAI_CLUSTER = "[\u0e40-\u0e44]?[\u0e01-\u0e2e][\u0e31\u0e34-\u0e3a\u0e47-\u0e4e]*[\u0e30\u0e32\u0e33\u0e45]?"

# Python's \w leaves out combining marks, so the pattern runs on a copy of the text in which they are all U+0300.
_MARK = "\u0300"
_LETTERS = rf"[^\W{UNSPACED}](?:[^\W{UNSPACED}]|{_MARK})*"
_WORD = re.compile(
    rf"(?:{THAI_CLUSTER}){_MARK}*"
    rf"|(?:[A-Za-z]\.){{2,8}}(?!\w)"  # U.S.
    rf"|{_LETTERS}(?:(?:[-'’&]|(?<=\d)[.,:/](?=\d)){_LETTERS})*"  # well-known, O'Brien, 1,000.5
    rf"|[\U0001f1e6-\U0001f1ff]{{2}}|\.{{2,}}|--+"  # A flag, and the marks that come in runs.
    rf"|\S(?:{_MARK}|(?<={_MARK})[\u2600-\u27bf\U0001f300-\U0001faff])*"
)
CLITIC = re.compile(r"(?<=\w)(?:n['’]t|['’](?:s|d|m|re|ve|ll))$", re.IGNORECASE)


def word_offsets(text: str) -> list[tuple[int, int]]:
    """The start and the end, in characters, of each word of a text.

    >>> text = "Zoë's well-known café costs $3.50."
    >>> [text[start:end] for start, end in word_offsets(text)]
    ['Zoë', "'s", 'well-known', 'café', 'costs', '$', '3.50', '.']

    Punctuation stands apart, except inside numbers, abbreviations and hyphenated words, and English endings such as
    "n't" are words, as in the CoNLL data sets. Scripts without spaces give a word for each character or cluster.
    """
    if not isinstance(text, str):
        raise TypeError(f"Expected one string, but got {show(text)}.")
    check_text(text)
    stand_ins = {ord(character): _stand_in(character) for character in set(text)}
    text = text.translate({code: stand_in for code, stand_in in stand_ins.items() if stand_in})
    spans = []
    for match in _WORD.finditer(text):
        start, end = match.span()
        clitic = CLITIC.search(text, max(start + 1, end - 3), end)
        if clitic:
            spans.append((start, clitic.start()))
            start = clitic.start()
        spans.append((start, end))
    return spans


class SplitText(str):
    """A text that knows where its words are, since a model may split it otherwise than `word_offsets` does."""

    offsets: list[tuple[int, int]]


def text_and_offsets(value: str | Sequence[object]) -> tuple[str, list[tuple[int, int]]]:
    """A text, and where its words are. A list of words counts as one text, with a space between each two."""
    if isinstance(value, SplitText):
        return str(value), value.offsets
    if isinstance(value, str):
        return value, word_offsets(value)
    words = list(map(str, value))
    starts = itertools.accumulate((len(word) + 1 for word in words), initial=0)
    return " ".join(words), [(start, after - 1) for start, after in itertools.pairwise(starts)]


def _stand_in(character: str) -> str | None:
    category = unicodedata.category(character)
    if category == "Cc" or character in "\u200b\u200e\u200f\ufeff":
        return " "
    if "\u0e00" <= character <= "\u0e7f":  # The pattern knows Thai's marks by name.
        return None
    skin_tone = "\U0001f3fb" <= character <= "\U0001f3ff"
    if category[0] == "M" or character in "\u00ad\u200c\u200d" or skin_tone:
        return _MARK
    return None
