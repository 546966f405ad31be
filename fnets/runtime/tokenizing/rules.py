"""How fnets' own tokenizers normalise and split a text, as the parts of a tokenizer.json.

The file is written here and not by the library, so that it has the same bytes under every version of that.
"""

import re
from collections.abc import Iterable, Sequence

from fnets.runtime.tokenizing.library import Definition, spell
from fnets.runtime.words import THAI_CLUSTER, UNSPACED

UNKNOWN = "<unk>"
CHARACTER = "CHAR:"  # No lower-cased word can start with it.
CONTINUED = "##"  # Before a piece that continues a word. No word starts with it, since "#" stands alone.

LINE_BREAK = r"<[Bb][Rr] ?/?>"
COMMON_MARKS = ".,;:'\"()*/-"  # A seventh of the tokens of English prose.

# Currency signs, arrows, mathematical signs and emoji, by block, so that no version of Unicode changes them.
_SYMBOLS = "\u00a2-\u00a9\u00ac\u00ae\u00b0\u00b1\u00d7\u00f7\u20a0-\u20cf\u2190-\u2bff\U0001f000-\U0001faff"


def _replace(pattern: str, content: str) -> Definition:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


# The library lowers one character at a time, which leaves a second dot on a Turkish İ and no final sigma in Greek.
_MENDS = [_replace("i\u0307", "i"), _replace("(?<=[\u0386-\u03ce\u1f00-\u1ffc])\u03c3(?![\\p{L}\\p{M}])", "\u03c2")]
_LOWER_CASE = [{"type": "Lowercase"}, *_MENDS]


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
    """For running text. `counting.py` takes a short cut through these rules for ASCII, and must change with them."""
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
    if lowercase:
        normalizers += _LOWER_CASE
    alone = {"Regex": f"{THAI_CLUSTER}|[{UNSPACED}{_SYMBOLS}]\\p{{M}}*"}
    steps = [{"type": "Split", "pattern": alone, "behavior": "Isolated", "invert": False}, {"type": "BertPreTokenizer"}]
    return _rules(normalizers, {"type": "Sequence", "pretokenizers": steps})


def split_alike(rules: Definition, own: Definition) -> bool:
    """Whether `rules` split a text, and treat letter case and punctuation, as fnets' `own` rules do."""
    if rules.get("added_tokens") or rules.get("pre_tokenizer") != own["pre_tokenizer"]:
        return False
    sample = [f"Ä b{COMMON_MARKS}!"]
    return spell(rules, sample) == spell(own, sample)


def is_mostly_unspaced(texts: Iterable[str]) -> bool:
    """Whether most of their letters are of scripts that are written without spaces."""
    text = " ".join(texts)
    return 2 * len(re.findall(f"[{UNSPACED}]", text)) > sum(map(str.isalpha, text))


def word_rules() -> Definition:
    """For words that are split already, and stay whole."""
    return _rules([{"type": "NFKC"}, *_LOWER_CASE], None)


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
