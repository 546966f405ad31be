import gzip

import numpy as np
import pytest

from fnets.data import read_vectors

GLOVE = "The 9 9\nthe 1 2\n. . . 7 7\nCAFE\u0301 3 -4e0 \nCafé 8 8\n"


@pytest.mark.parametrize("header", ["", "5 2\n"])
def test_words_match_as_the_tokenizer_normalises_them(tmp_path, header):
    (tmp_path / "v.gz").write_bytes(gzip.compress((header + GLOVE).encode()))
    table, found = read_vectors(tmp_path / "v.gz", ["café", ".", "the"])
    assert table.dtype == np.float32
    assert (table.tolist(), found.tolist()) == ([[3, -4], [0, 0], [1, 2]], [True, False, True])


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "no vectors"),
        (b"a 1 2\nb 1\n", "Line 2 .* 1 number, but the vectors have 2"),
        (b"a 1 2\nb 1 2 3\n", "Line 2 .* 3 numbers"),
        (b"b 1 2\na 1 nan\n", "Line 2 .* finite numbers"),
        (b"a 0,5 0,25\n", "Line 1 .* finite numbers"),
        (b"3 2\na 1 2\n", "ends after 1 of its 3"),
        (b"1 2\na \xcd\xcc\x8c\xbf\xcd\xcc\x8c\xbf\n", "binary format"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "v.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_vectors(tmp_path / "v.txt", ["a"])
