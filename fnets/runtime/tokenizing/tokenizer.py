"""From text to ids, by one definition that training, artifacts and other languages share."""

import array
import collections
import functools
import itertools
import json
import numbers
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fnets.runtime.files import PathLike
from fnets.runtime.limits import check_text
from fnets.runtime.lines import open_lines, suffix_of
from fnets.runtime.messages import show, show_all
from fnets.runtime.ragged import Ragged, pad_offsets, round_up, with_spare_rows
from fnets.runtime.spool import Spool
from fnets.runtime.tokenizing.blocks import as_words, blocks_of
from fnets.runtime.tokenizing.counting import count_texts, count_whole_words, count_words, most_frequent
from fnets.runtime.tokenizing.library import Definition, Engine, portable, spell
from fnets.runtime.tokenizing.rules import (
    CHARACTER,
    COMMON_MARKS,
    CONTINUED,
    UNKNOWN,
    is_spelling,
    split_alike,
    text_rules,
    with_spelling,
    word_level,
    word_piece,
    word_rules,
)

TOKENIZER_FILE = "tokenizer.json"  # What artifacts and checkpoints call it.
_SPECIAL = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")

_LONGEST_UNSPELLED = 16  # Characters. A longer run is seldom one word, and its letters tell more than an id would.


class Tokenizer:
    """Turns texts into ids. Make one with `learn`, `from_file`, `from_words` or `from_json`.

    Its rules and vocabulary are one tokenizer.json of Hugging Face's `tokenizers`. That library's versions 0.23 and 1.0
    give the same ids, except on about 500 rare characters. A BPE or Unigram file that 1.0 saved needs 1.0.

    >>> tokenizer = Tokenizer.learn(["The cat sat.", "The dog sat."])
    >>> tokenizer.tokens("The bird SAT.")
    ['the', '<unk>', 'sat', '.']
    >>> tokenizer.encode(["The cat", ""]).to_list()
    [[2, 3], []]
    """

    def __init__(self, definition: Definition) -> None:
        self._json = json.dumps(definition | {"padding": None, "truncation": None}, ensure_ascii=False)
        self._engine = Engine(self._json)
        model = definition["model"]
        self._has_decoder = bool(definition.get("decoder"))
        self._continues_a_word = model.get("continuing_subword_prefix")
        self._ids: dict[str, int]
        if model.get("type") == "WordLevel" and not definition.get("added_tokens"):
            self._ids = model["vocab"]
        else:
            self._ids = self._engine.vocabulary()
        self._added = [token["content"] for token in definition.get("added_tokens") or ()]
        self._spells = is_spelling(model)
        self._size = max(self._ids.values(), default=-1) + 1
        self._unknown_id = model.get("unk_id", self._ids.get(model.get("unk_token")))
        if model.get("type") in ("WordLevel", "WordPiece") and self._unknown_id is None:
            raise ValueError(f"its unknown token {show(model.get('unk_token'))} is not in its vocabulary")

    @classmethod
    def learn(
        cls,
        texts: Iterable[str] | Iterable[Sequence[str]],
        *,
        vocab_size: int | None = None,
        min_count: int = 1,
        min_texts: int = 1,
        punctuation: bool = True,
        characters: bool = False,
        spelling: bool = False,
    ) -> "Tokenizer":
        """Learn a vocabulary of words: the most frequent first, and then `<unk>` for all others.

        - Text is normalised to NFKC and lower-cased. Accents stay. Curly quotation marks become straight, `<br />` and
          control characters become spaces, and invisible hints such as soft hyphens go.
        - White space separates words. Each punctuation mark, currency sign and emoji is a token, so `don't` is three.
        - Chinese, Japanese, Lao, Khmer and Burmese give a token for each character, and Thai one for each consonant
          with its vowels and tone.
        - A word of more than 100 characters is unknown. Past two million distinct words, or four times `vocab_size`,
          the rarest are forgotten, so the lowest counts are approximate.

        Args:
            texts: Strings, or lists of words.
            vocab_size: The most ids to have, `<unk>` and any characters included.
            min_count: How often a word must occur to get an id.
            min_texts: In how many different texts a word or a character must occur. Above 1 it takes a second pass.
                With 1, the vocabulary spells out what a single text says, such as a name or a card number.
            punctuation: Whether the common marks, `. , ; : ' " ( ) * / -`, are tokens. Others, such as `?`, always are.
            characters: Make a tagger's tokenizer, which encodes a word as the id of the whole word in lower case,
                followed by an id for each of its characters.
            spelling: Encode a word that has no id as its characters, such as `c ##a ##t`, and not as `<unk>`. Words
                of more than 16 characters get none.
        """
        if characters and spelling:
            raise ValueError("With characters, every word is spelled already. Leave spelling out.")
        least = 4 if characters else 2
        if vocab_size is not None and not (isinstance(vocab_size, numbers.Integral) and vocab_size >= least):
            raise ValueError(f"vocab_size must be a whole number from {least} up, or None, not {show(vocab_size)}.")
        for name, count in (("min_count", min_count), ("min_texts", min_texts)):
            if not (isinstance(count, numbers.Integral) and count >= 1):
                raise ValueError(f"{name} must be a whole number from 1 up, not {show(count)}.")
        if min_texts > 1 and isinstance(texts, Iterator):
            texts = list(texts)
        min_count = max(min_count, min_texts)
        if characters:
            return cls(_learn_words_and_characters(texts, vocab_size, min_count, min_texts))
        counts = count_words((strings for strings, _ in blocks_of(texts)), vocab_size or 0)
        if not punctuation:
            for mark in COMMON_MARKS:
                counts.pop(mark, None)
        rules = text_rules(punctuation=punctuation)
        words = most_frequent(counts, None, min_count)
        if min_texts > 1:
            shared = _shared_tokens(cls(word_level(rules, [*words, UNKNOWN])), texts, min_texts)
            words = [word for word in words if word in shared]
        if vocab_size is not None:
            words = words[: vocab_size - 1]
        if not spelling:
            return cls(word_level(rules, [*words, UNKNOWN]))
        letters = _letter_counts(words)
        if min_texts > 1:  # Rare words are spelled, and may have letters that no common word has.
            shared = _shared_characters(texts, min_texts).union(letters)
            letters = {letter: count for letter, count in _letter_counts(counts).items() if letter in shared}
        return cls(with_spelling(rules, _with_letters(words, letters, vocab_size)))

    @classmethod
    def from_words(cls, words: Iterable[str]) -> "Tokenizer":
        """Give each word its index as its id, and add `<unk>` at the end unless the words include `<unk>` or `[UNK]`.

        Texts are split as `learn` splits them, and lower-cased unless some word has a capital. A list with `[UNK]` and
        pieces that start with `##` is taken for BERT's, and gives a WordPiece tokenizer.
        """
        if isinstance(words, str):
            raise TypeError("Expected a list of words, but got one string. For a file, use Tokenizer.from_file.")
        ids: dict[str, int] = {}
        for index, word in enumerate(words):
            if not isinstance(word, str):
                raise TypeError(f"Word {index} of the vocabulary is {show(word)}, not a string.")
            check_text(word, index)
            if ids.setdefault(str(word), index) != index:
                raise ValueError(f"The vocabulary has {show(word)} twice, as ids {ids[word]} and {index}. Remove one.")
        if not ids:
            raise ValueError("The vocabulary is empty. Give it at least one word.")
        ordinary = [word for word in ids if not _SPECIAL.fullmatch(word)]
        lowercase = all(word == word.lower() for word in ordinary)
        if "[UNK]" in ids and any(word.startswith("##") for word in ordinary):
            return cls(word_piece(list(ids), lowercase))
        rules = text_rules(lowercase)
        odd = [word for word in ordinary if not (word.isascii() and word.isalnum())]
        lost = [
            word
            for word, pieces in zip(odd, spell(rules, odd), strict=True)
            if pieces[:-1].decode() != word or " " in word
        ]
        if lost:
            warnings.warn(
                f"No text can give {len(lost):,} of the vocabulary's words, because texts are normalised and split at "
                f"spaces and punctuation: {show_all(lost, 3)}. To split texts another way, bring a tokenizer.json.",
                stacklevel=2,
            )
        unknown = next((word for word in (UNKNOWN, "[UNK]", "<UNK>") if word in ids), UNKNOWN)
        return cls(word_level(rules, list(ids | {unknown: 0}), unknown))

    @classmethod
    def from_file(cls, path: PathLike) -> "Tokenizer":
        """Load a tokenizer.json, or a vocabulary (see `from_words`): a word a line, perhaps with its count or id."""
        with open_lines(path) as file:
            lines = list(file)
        text = "".join(lines)
        if suffix_of(path) == ".json" or re.match(r'\s*\{\s*"\w+"\s*:', text):
            return cls._parse(text, file.name)
        words = [line.strip(" \t\r\n") for line in lines]
        while words and not words[-1]:
            words.pop()
        if "" in words:
            raise ValueError(
                f"Line {words.index('') + 1} of {file.name} is empty. Each line must hold the word for an id."
            )
        if all(re.fullmatch(r"[^ \t]+[ \t]+[0-9]{1,18}", line) for line in words):
            figures = [int(line.split()[-1]) for line in words]
            words = [re.split(r"[ \t]", line)[0] for line in words]
            if sorted(figures) == list(range(len(words))):  # Ids, and not counts.
                words = [word for _, word in sorted(zip(figures, words, strict=True))]
        try:
            return cls.from_words(words)
        except ValueError as error:
            raise ValueError(f"Cannot use {file.name}. {error}") from None

    @classmethod
    def from_json(cls, text: str) -> "Tokenizer":
        """Load the contents of a tokenizer.json, with its padding and truncation off."""
        return cls._parse(text, "The text")

    @classmethod
    def _parse(cls, text: str, name: str) -> "Tokenizer":
        try:
            definition = json.loads(text)
            if not isinstance(definition, dict) or not isinstance(definition.get("model"), dict):
                raise ValueError("it has no 'model'")
            return cls(portable(definition))
        except (LookupError, TypeError, AttributeError):
            raise ValueError(f"{name} is not a usable tokenizer.json: some of its parts are missing.") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is not a usable tokenizer.json: {error}.") from None

    def to_json(self) -> str:
        """The tokenizer.json, which the `tokenizers` library loads in any language."""
        return self._json

    @property
    def vocab_size(self) -> int:
        """One more than the largest id: the rows that an embedding needs."""
        return self._size

    @property
    def unknown_id(self) -> int | None:
        """The id of words outside the vocabulary, or None if this tokenizer can spell everything."""
        return self._unknown_id

    @property
    def _characters(self) -> bool:
        """Whether a word encodes as its own id and then those of its characters."""
        return CHARACTER + UNKNOWN in self._ids

    @functools.cached_property
    def vocabulary(self) -> list[str]:
        """The token for each id. An id that a tokenizer.json leaves out has the empty string."""
        tokens = [""] * self._size
        for token, id in self._ids.items():
            tokens[id] = token
        for token in filter(self._ids.__contains__, self._added):  # Version 1.0 also lists them as a model spells them.
            tokens[self._ids[token]] = token
        return tokens

    @functools.cached_property
    def _letters(self) -> np.ndarray | None:
        if not self._spells:
            return None
        own = (token.removeprefix(CONTINUED) for token in self.vocabulary)
        codes = np.array([ord(token) if len(token) == 1 else 0 for token in own], np.int32)
        return np.where([token.startswith(CONTINUED) for token in self.vocabulary], -codes, codes)

    def tokens(self, text: str) -> list[str]:
        """The token for each id of one text, so an unknown word shows as the unknown token."""
        if not isinstance(text, str):
            raise TypeError(f"Expected one string, but got {show(text)}.")
        ids, offsets = self._encode([text])
        return [self.vocabulary[id] for id in ids[: offsets[-1][-1]].tolist()]

    def encode(self, texts: Iterable[str] | Iterable[Sequence[str]]) -> Ragged:
        """The int32 ids of each text, in NumPy arrays, with no special tokens added.

        Lists of words give two levels: sentences, their words, and each word's ids, of which there is at least one.
        With `characters`, so do strings, split at `word_offsets`. Texts are taken a block at a time, and many ids
        lie in a memory-mapped temporary file, so `texts` may be larger than memory.
        """
        ids, (outer, *inner) = self._encode(texts)
        return Ragged(ids, (outer, *map(pad_offsets, inner)))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of one sequence of ids, by the tokenizer's decoder. Without one, spaces separate the words."""
        ids = list(map(int, ids))
        outside = [id for id in ids if not 0 <= id < self._size]
        if outside:
            raise ValueError(
                f"The id {outside[0]} is outside the vocabulary, whose ids run from 0 to {self._size - 1}."
            )
        if self._has_decoder:
            return self._engine.decode(ids)
        text = " ".join(self.vocabulary[id] for id in ids)
        if self._continues_a_word:
            return text.replace(f" {self._continues_a_word}", "")
        return text

    def _encode(self, texts: Iterable[Any]) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        if type(texts) is list and len(texts) == 1 and type(texts[0]) is str and not self._characters:  # For latency.
            check_text(texts[0], 0)
            ids, lengths = self._engine.encode(texts)
            return with_spare_rows(ids), (np.array([0, *lengths], np.int32),)
        outer = array.array("q", [0])
        inner = array.array("q", [0])
        nested = self._characters
        with Spool() as spool:
            for strings, counts in blocks_of(texts):
                if counts is None and not nested:
                    ids, lengths = self._engine.encode(strings)
                else:
                    nested = True
                    words, counts = as_words(strings, counts)
                    ids, lengths = self._encode_words(words)
                    outer.extend(itertools.accumulate(counts, initial=outer.pop()))
                inner.extend(itertools.accumulate(lengths, initial=inner.pop()))
                spool.write(ids.data)
            spool.write_zeros((round_up(inner[-1]) - inner[-1]) * np.int32().itemsize)
            values = np.frombuffer(spool.contents(), np.int32)
        dtype = np.int32 if inner[-1] < 2**31 else np.int64
        levels = [outer, inner] if nested else [inner]
        return values, tuple(np.array(level, dtype) for level in levels)

    def _encode_words(self, words: list[str]) -> tuple[np.ndarray, list[int]]:
        distinct = list(dict.fromkeys(words))
        ids, lengths = self._engine.encode(distinct)
        flat = iter(ids.tolist())
        known = {word: list(itertools.islice(flat, length)) for word, length in zip(distinct, lengths, strict=True)}
        other = self._ids.get(CHARACTER + UNKNOWN)
        for word, own in known.items():
            if not own:
                if self._unknown_id is None:
                    raise ValueError(
                        f"The word {show(word)} has no tokens, and the tokenizer no unknown id. Remove it."
                    )
                own.append(self._unknown_id)
            if other is not None:
                own += [self._ids.get(CHARACTER + c, other) for c in unicodedata.normalize("NFC", word)]
        each = [known[word] for word in words]
        return np.fromiter(itertools.chain.from_iterable(each), np.int32), list(map(len, each))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer.from_json, (self._json,)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Tokenizer):
            return self._json == other._json
        return NotImplemented

    def __hash__(self) -> int:
        return hash(self._json)

    def __repr__(self) -> str:
        if self._characters:
            return f"Tokenizer(vocab_size={self._size}, characters=True)"
        return f"Tokenizer(vocab_size={self._size})"


def parse_tokenizer(text: str, name: str) -> Tokenizer:
    """`Tokenizer.from_json`, whose errors call the text by this name."""
    return Tokenizer._parse(text, name)


def letters_of(tokenizer: Tokenizer) -> np.ndarray | None:
    """int32 `[vocab_size]` if it was learned with `spelling`, and else None.

    A token of one character has its code point, negated if it continues a word. The others have 0.
    """
    return tokenizer._letters


def are_known(tokenizer: Tokenizer, ids: np.ndarray) -> np.ndarray:
    """For each of the ids of some whole texts, whether it is neither unknown nor a letter of an unknown word."""
    known = ids != tokenizer._unknown_id
    if tokenizer._letters is not None:
        begins = tokenizer._letters[ids] >= 0
        known &= begins
        known[:-1] &= begins[1:]
    return known


def extended(
    tokenizer: Tokenizer, texts: Iterable[str] | Iterable[Sequence[str]], most: int | None = None, min_texts: int = 1
) -> Tokenizer:
    """The tokenizer with up to `most` more ids at its end, for the new tokens that `min_texts` of these texts have.

    A tokenizer that does not split texts as `learn` does, such as a pretrained one, is returned as it is.
    """
    definition = json.loads(tokenizer._json)
    rules = {part: value for part, value in definition.items() if part != "model"}
    is_own = tokenizer._spells or definition["model"].get("type") == "WordLevel"
    if not is_own or len(tokenizer._ids) != tokenizer._size:
        return tokenizer
    if tokenizer._characters:
        known = [word_rules()]
    else:
        known = [text_rules(), text_rules(punctuation=False)]
    alike = [own for own in known if split_alike(rules, own)]
    if not alike:
        return tokenizer
    options = {"punctuation": text_rules() in alike, "characters": tokenizer._characters, "spelling": tokenizer._spells}
    found = Tokenizer.learn(texts, min_texts=min_texts, **options).vocabulary  # type: ignore[arg-type]
    new = [token for token in found if token not in tokenizer._ids and token != UNKNOWN][:most]
    definition["model"]["vocab"] |= {token: id for id, token in enumerate(new, tokenizer._size)}
    if new:
        return Tokenizer(definition)
    return tokenizer


def _learn_words_and_characters(
    texts: Iterable[Any], vocab_size: int | None, min_count: int, min_texts: int
) -> Definition:
    def definition(words: list[str], letters: list[str]) -> Definition:
        characters = [CHARACTER + letter for letter in [*letters, UNKNOWN]]
        return word_level(word_rules(), [*words, UNKNOWN, *characters])

    blocks = (as_words(*block)[0] for block in blocks_of(texts))
    word_counts, letter_counts = count_whole_words(blocks, vocab_size or 0)
    word_counts.pop(UNKNOWN, None)
    words = most_frequent(word_counts, None, min_count)
    letters = most_frequent(letter_counts, None, min_count)
    if min_texts > 1:
        shared = _shared_tokens(Tokenizer(definition(words, letters)), texts, min_texts)
        words = [word for word in words if word in shared]
        letters = [letter for letter in letters if CHARACTER + letter in shared]
    if vocab_size is not None:  # Letters get up to half of the ids. Words and letters each have an unknown id.
        letters = letters[: vocab_size // 2 - 1]
        words = words[: vocab_size - len(letters) - 2]
    return definition(words, letters)


def _shared_tokens(tokenizer: Tokenizer, texts: Iterable[Any], min_texts: int) -> set[str]:
    """The tokens that at least so many of the texts have."""
    ids, offsets = tokenizer._encode(texts)
    starts = functools.reduce(lambda outer, inner: inner[outer], offsets)
    counts = count_texts(ids, starts, tokenizer.vocab_size)
    return set(itertools.compress(tokenizer.vocabulary, counts >= min_texts))


def _shared_characters(texts: Iterable[Any], min_texts: int) -> set[str]:
    """The characters, in lower case, that at least so many of the texts have."""
    counts: collections.Counter[str] = collections.Counter()
    for text in texts:
        whole = text if isinstance(text, str) else "".join(text)
        counts.update(set(whole.lower()))
    return {character for character, count in counts.items() if count >= min_texts}


def _letter_counts(words: Iterable[str]) -> dict[str, int]:
    return collections.Counter("".join(word for word in words if len(word) > 1))


def _with_letters(words: list[str], counts: dict[str, int], vocab_size: int | None) -> list[str]:
    """The words, `<unk>`, and the tokens that spell them. Letters get at most a quarter of any `vocab_size`."""
    words = [word for word in words if len(word) <= _LONGEST_UNSPELLED]
    most_letters = None if vocab_size is None else vocab_size // 8
    letters = []
    for letter in most_frequent(counts, most_letters, 1):
        letters += [letter, CONTINUED + letter]
    if vocab_size is not None:
        words = words[: vocab_size - 1 - len(letters)]
    return list(dict.fromkeys([*words, UNKNOWN, *letters]))
