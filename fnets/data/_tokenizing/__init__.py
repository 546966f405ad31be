"""From text to ids."""

from fnets.data._tokenizing.rules import normalise_words, word_offsets, word_piece
from fnets.data._tokenizing.tokenizer import Tokenizer, check_texts
