"""Pretrained word vectors, in the text formats of GloVe and word2vec."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from fnets.runtime import Lines, PathLike, count_of, in_groups, normalise_words, open_lines, show

_LINES_AT_ONCE = 2000


def read_vectors(path: PathLike, vocabulary: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The vector of each word of a vocabulary, from a text file of GloVe, word2vec or fastText, compressed or not.

    Returns a float32 table of shape [len(vocabulary), width], and for each word whether the file had it; the other rows
    are zero. A word takes the vector with its own spelling or, failing that, the first that is spelled the same once
    both are normalised and in lower case. The file is streamed, so it may be larger than memory.
    """
    if (
        isinstance(vocabulary, str)
        or not hasattr(vocabulary, "__len__")
        or not all(isinstance(w, str) for w in vocabulary)
    ):
        raise TypeError(f"Expected a list of words, such as tokenizer.vocabulary, but got {show(vocabulary)}.")
    words = list(vocabulary)
    rows: dict[str, list[int]] = {}
    for row, word in enumerate(normalise_words(words)):
        rows.setdefault(word, []).append(row)
    found = np.zeros(len(words), bool)
    exact = np.zeros(len(words), bool)
    table = None
    with open_lines(path) as lines:
        entries = _entries(lines)
        for block in in_groups(entries, _LINES_AT_ONCE):
            if table is None:
                _, _, figures = block[0]
                table = np.zeros((len(words), figures.count(" ") + 1), np.float32)
            keys = normalise_words([word for _, word, _ in block])
            for (number, word, figures), key in zip(block, keys, strict=True):
                for row in rows.get(key, ()):
                    if not found[row] or (words[row] == word and not exact[row]):
                        table[row] = _vector(figures, number, lines.name)
                        found[row] = True
                        exact[row] = words[row] == word
    if table is None:
        raise ValueError(f"There are no vectors in {lines.name}.")
    return table, found


def _entries(lines: Lines) -> Iterator[tuple[int, str, str]]:
    """Each line's number, its word, and its figures with one space between them."""
    width = 0
    promised = 0
    count = 0
    try:
        for number, line in enumerate(lines, 1):
            line = line.strip(" \t\r\n")
            if "\t" in line or "  " in line:
                line = re.sub(r"[ \t]+", " ", line)
            if not line:
                continue
            if not width and re.fullmatch(r"[0-9]{1,12} [1-9][0-9]{0,8}", line):  # word2vec's header.
                promised, width = map(int, line.split())
                continue
            word, _, figures = line.partition(" ")
            if not width:
                width = len(_vector(figures, number, lines.name))
            extra = line.count(" ") - width
            if extra > 0 and not re.fullmatch(r"[-+]?[0-9.]*[0-9](e[-+]?[0-9]+)?", figures.split(" ")[extra - 1]):
                *parts, figures = line.split(" ", extra + 1)  # A few of GloVe's words hold spaces.
                word = " ".join(parts)
            elif extra:
                raise ValueError(
                    f"Line {number} of {lines.name} has {count_of(width + extra, 'number')}, "
                    f"but the vectors have {width}."
                )
            count += 1
            yield number, word, figures
    except ValueError as error:
        if not count and (promised or isinstance(error.__context__, UnicodeError)):
            raise ValueError(
                f"{error} If this is word2vec's binary format, save it as text: gensim's save_word2vec_format does."
            ) from None
        raise
    if count < promised:
        raise ValueError(f"{lines.name} ends after {count:,} of its {promised:,} vectors. Copy or download it again.")


def _vector(figures: str, number: int, name: str) -> np.ndarray:
    try:
        vector = np.array(figures.split(" "), np.float64)
        if (abs(vector) <= np.finfo(np.float32).max).all():
            return vector
    except ValueError:
        pass
    raise ValueError(f"Line {number} of {name} is not a word and then finite numbers: it goes on {show(figures)}.")
