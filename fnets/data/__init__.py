"""From files to examples, and from text to ids, in NumPy on the host."""

from fnets._examples import Dataset
from fnets.data._imdb import fetch_imdb
from fnets.data._reading import RowLayout, dataset_of, read, read_like, read_texts, stream_examples, stream_rows
from fnets.data._sample import sample
from fnets.data._vectors import read_vectors
from fnets.runtime import Tokenizer, word_offsets

__all__ = ["Dataset", "Tokenizer", "fetch_imdb", "read", "read_texts", "read_vectors", "sample", "word_offsets"]
