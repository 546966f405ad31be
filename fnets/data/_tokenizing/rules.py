"""How fnets' own tokenizers normalise and split a text, as the parts of a tokenizer.json.

The file is written here and not by the library, so that it has the same bytes under every version of that.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from fnets._core import show
from fnets.data._limits import check_text
from fnets.data._tokenizing.library import Definition, spell

UNKNOWN = "<unk>"
CHARACTER = "CHAR:"  # No lower-cased word can start with it.
CONTINUED = "##"  # Before a piece that continues a word. No word starts with it, since "#" stands alone.

LINE_BREAK = r"<[Bb][Rr] ?/?>"
COMMON_MARKS = ".,;:'\"()*/-"  # A seventh of the tokens of English prose.

# Scripts that are written without spaces: Thai, Lao, Myanmar, Khmer, kana and Han.
UNSPACED = (
    "\u0e01-\u0e4f\u0e81-\u0ecf\u1000-\u103f\u1780-\u17d3\u3005-\u3007\u3041-\u30ff\u31f0-\u31ff"
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)
# Currency signs, arrows, mathematical signs and emoji, by block, so that no version of Unicode changes them.
_SYMBOLS = "\u00a2-\u00a9\u00ac\u00ae\u00b0\u00b1\u00d7\u00f7\u20a0-\u20cf\u2190-\u2bff\U0001f000-\U0001faff"
# A Thai consonant goes with the vowels that are written before and after it.
THAI_CLUSTER = "[\u0e40-\u0e44]?[\u0e01-\u0e2e][\u0e31\u0e34-\u0e3a\u0e47-\u0e4e]*[\u0e30\u0e32\u0e33\u0e45]?"


def _replace(pattern: str, content: str) -> Definition:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _rules(normalizers: list[Definition], pre_tokenizer: Definition | None) -> Definition:
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": pre_tokenizer,
        "post_processor": None,
        "decoder": None,
    }


def text_rules(lowercase: bool = True, punctuation: bool = True) -> Definition:
    """For running text. `_counting` takes a short cut through these rules for ASCII, and must change with them."""
    normalizers = [
        _replace(LINE_BREAK, " "),
        _replace("[\\x00-\\x08\\x0e-\\x1f\\x7f\u200b]", " "),  # Control characters, and the space of no width.
        _replace("[\u00ad\u200e\u200f\u2060\ufe0e\ufe0f\ufeff]", ""),  # Hints on how to draw the text.
        _replace("[\u2018\u2019]", "'"),
        _replace("[\u201c\u201d]", '"'),
        {"type": "NFKC"},
    ]
    if not punctuation:
        normalizers.append(_replace(f"[{COMMON_MARKS}]", " "))
    alone = {"Regex": f"{THAI_CLUSTER}|[{UNSPACED}{_SYMBOLS}]\\p{{M}}*"}
    steps = [{"type": "Split", "pattern": alone, "behavior": "Isolated", "invert": False}, {"type": "BertPreTokenizer"}]
    return _rules(normalizers + [{"type": "Lowercase"}] * lowercase, {"type": "Sequence", "pretokenizers": steps})


def is_mostly_unspaced(texts: Iterable[str]) -> bool:
    """Whether most of their letters are of scripts that are written without spaces."""
    text = " ".join(texts)
    return 2 * len(re.findall(f"[{UNSPACED}]", text)) > sum(map(str.isalpha, text))


def word_rules() -> Definition:
    """For words that are split already, and stay whole."""
    return _rules([{"type": "NFKC"}, {"type": "Lowercase"}], None)


def normalise_words(words: Sequence[str]) -> list[str]:
    """Each word as `word_rules` leaves it."""
    others = [word for word in words if not word.isascii()]
    spelled = dict(zip(others, spell(word_rules(), others), strict=True))
    return [word.lower() if word.isascii() else spelled[word][:-1].decode() for word in words]


def word_level(rules: Definition, words: Sequence[str], unknown: str = UNKNOWN) -> Definition:
    vocab = {word: id for id, word in enumerate(words)}
    return rules | {"model": {"type": "WordLevel", "vocab": vocab, "unk_token": unknown}}


_SPELLING = {"type": "BPE", "merges": [], "ignore_merges": True, "continuing_subword_prefix": CONTINUED}


def with_spelling(rules: Definition, tokens: Sequence[str]) -> Definition:
    """Byte-pair encoding with no merges: a word in the vocabulary is one token, and any other is its characters."""
    return rules | {"model": word_level(rules, tokens)["model"] | _SPELLING}


def is_spelling(model: Definition) -> bool:
    return all(model.get(key) == value for key, value in _SPELLING.items())


def word_piece(words: Sequence[str], lowercase: bool) -> Definition:
    """What BERT's vocab.txt stands for."""
    bert = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": lowercase}
    rules = word_level(_rules([{"type": "BertNormalizer", **bert}], {"type": "BertPreTokenizer"}), words, "[UNK]")
    rules["model"] |= {"type": "WordPiece", "continuing_subword_prefix": CONTINUED, "max_input_chars_per_word": 100}
    return rules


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
_CLITIC = re.compile(r"(?<=\w)(?:n['’]t|['’](?:s|d|m|re|ve|ll))$", re.IGNORECASE)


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
    text = text.translate({ord(c): stand_in for c in set(text) if (stand_in := _stand_in(c))})
    spans = []
    for match in _WORD.finditer(text):
        start, end = match.span()
        if clitic := _CLITIC.search(text, max(start + 1, end - 3), end):
            spans.append((start, clitic.start()))
            start = clitic.start()
        spans.append((start, end))
    return spans


def _stand_in(character: str) -> str | None:
    category = unicodedata.category(character)
    if category == "Cc" or character in "\u200b\u200e\u200f\ufeff":
        return " "
    if "\u0e00" <= character <= "\u0e7f":  # The pattern knows Thai's marks by name.
        return None
    skin_tone = "\U0001f3fb" <= character <= "\U0001f3ff"
    return _MARK if category[0] == "M" or character in "\u00ad\u200c\u200d" or skin_tone else None
