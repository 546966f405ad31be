"""From files to examples, and from text to ids, in NumPy on the host."""

from fnets.data._corpora import fetch_imdb, sample
from fnets.data._dataset import Dataset
from fnets.data._reading import read, read_rows, read_texts
from fnets.data._tokenizing import Tokenizer, word_offsets
from fnets.data._vectors import read_vectors

__all__ = ["Dataset", "Tokenizer", "fetch_imdb", "read", "read_texts", "read_vectors", "sample", "word_offsets"]
