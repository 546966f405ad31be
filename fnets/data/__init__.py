"""From files to examples, and from text to ids, in NumPy on the host."""

from fnets.data._dataset import Dataset
from fnets.data._imdb import fetch_imdb
from fnets.data._read import read, read_texts
from fnets.data._sample import sample
from fnets.data._tokenizer import Tokenizer
from fnets.data._vectors import read_vectors
from fnets.data._words import word_offsets

__all__ = ["Dataset", "Tokenizer", "fetch_imdb", "read", "read_texts", "read_vectors", "sample", "word_offsets"]
