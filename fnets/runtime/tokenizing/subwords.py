"""Learning pieces of words by byte-pair encoding, for a tokenizer that can write any text and give it back exactly.

Version 1.0 of `tokenizers` has no trainer.
"""

import collections
import heapq
import itertools
import re
import unicodedata
from collections.abc import Iterable

from fnets.runtime.tokenizing.library import Definition
from fnets.runtime.words import UNSPACED

Pair = tuple[str, str]

MOST_SUBWORDS = 8000
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
# The punctuation of ASCII, Latin-1, Arabic and Devanagari, the general block, and the wide forms of East Asia.
_PUNCTUATION = r"!-/:-@\[-`{-~" + "\u00a1-\u00bf\u060c\u061b\u061f\u0964\u0965\u2000-\u206f\u3000-\u303f\uff01-\uff20"
# No piece crosses the ends of a word. A digit, a mark and a character of a script without spaces each stand alone.
# Python and the library both run this pattern, so it has no class that only one of them knows.
_WORD = rf" ?[^\s0-9{_PUNCTUATION}{UNSPACED}]{{1,32}}| ?\S|\s"
_LEAST_USES = 5  # Texts with a word that has the pair. A rarer piece would get too few updates to be learned.


class _Word:
    """A distinct word in its present pieces, with the number of texts that have it and the first few of those."""

    def __init__(self, word: str) -> None:
        self.pieces = list(word)
        self.count = 0
        self.first_texts: list[int] = []

    def merge(self, pair: Pair) -> None:
        merged: list[str] = []
        for piece in self.pieces:
            if merged and (merged[-1], piece) == pair:
                merged[-1] += piece
            else:
                merged.append(piece)
        self.pieces = merged


def _words_and_characters(texts: Iterable[str], min_texts: int) -> tuple[list[_Word], list[str]]:
    """All words, and those characters that `min_texts` texts have, the commonest first."""
    words: dict[str, _Word] = {}
    characters: collections.Counter[str] = collections.Counter()
    for number, text in enumerate(texts):
        characters.update(set(text))
        for spelling in set(re.findall(_WORD, text)):
            if spelling not in words:
                words[spelling] = _Word(spelling)
            word = words[spelling]
            word.count += 1
            if word.count <= min_texts:
                word.first_texts.append(number)
    shared = [character for character, count in characters.items() if count >= min_texts]
    return list(words.values()), sorted(shared, key=lambda character: (-characters[character], character))


def _merges(words: list[_Word], pieces: set[str], most: int, min_texts: int) -> list[Pair]:
    """Join the commonest pair of neighbouring pieces, again and again. On a tie, the first in the alphabet."""
    counts: collections.Counter[Pair] = collections.Counter()
    words_with: dict[Pair, set[_Word]] = collections.defaultdict(set)

    def count(word: _Word, sign: int) -> list[Pair]:
        pairs = list(itertools.pairwise(word.pieces))
        for pair in pairs:
            counts[pair] += sign * word.count
            if sign > 0:
                words_with[pair].add(word)
            else:
                words_with[pair].discard(word)
        return pairs

    for word in words:
        count(word, 1)
    queue = sorted((-uses, pair) for pair, uses in counts.items())
    merges: list[Pair] = []
    while queue and len(merges) < most and -queue[0][0] >= _LEAST_USES:
        minus_uses, pair = heapq.heappop(queue)
        if -minus_uses != counts[pair] or not pieces.issuperset(pair):
            continue
        if len({text for word in words_with[pair] for text in word.first_texts}) < min_texts:
            continue
        merges.append(pair)
        pieces.add("".join(pair))
        changed: set[Pair] = set()
        for word in list(words_with[pair]):
            changed.update(count(word, -1))
            word.merge(pair)
            changed.update(count(word, 1))
        for other in changed:
            heapq.heappush(queue, (-counts[other], other))
    return merges


def learn_subwords(
    texts: Iterable[str], vocab_size: int, min_texts: int, *, merges: bool = True, tidy: bool = False
) -> Definition:
    """A tokenizer.json of the 256 bytes, the texts' characters, and the commonest pieces of their words.

    A word's first piece holds the space before it. A character that has no id is written as its bytes in UTF-8.

    Args:
        vocab_size: the most ids, besides the bytes.
        min_texts: in how many texts a character or a piece must occur.
        merges: without them, each character is a token.
        tidy: for texts that need not come back exactly. First bring each into the form NFC, with one space between
            its words and none around them, so that it counts the same however it was typed.
    """
    normalizers: list[Definition] = []
    decoders: list[Definition] = [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if tidy:
        normalizers.append({"type": "NFC"})
        normalizers.append({"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "})
        normalizers.append({"type": "Strip", "strip_left": True, "strip_right": True})
        texts = (" ".join(unicodedata.normalize("NFC", text).split()) for text in texts)
    if merges:  # The first word of a text then has the same pieces as any other.
        normalizers.append({"type": "Prepend", "prepend": " "})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        texts = (" " + text for text in texts)
    words, characters = _words_and_characters(texts, min_texts)
    characters = characters[:vocab_size]
    pairs = []
    if merges:
        pairs = _merges(words, set(characters), vocab_size - len(characters), min_texts)
    tokens = dict.fromkeys([*characters, *map("".join, pairs), *_BYTES])
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Split", "pattern": {"Regex": _WORD}, "behavior": "Isolated", "invert": False},
        "post_processor": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "vocab": {token: id for id, token in enumerate(tokens)},
            "merges": [list(pair) for pair in pairs],
            "byte_fallback": True,
        },
    }
