"""From text to ids."""

from fnets.runtime.tokenizing.blocks import check_texts
from fnets.runtime.tokenizing.rules import is_mostly_unspaced, normalise_words, word_piece
from fnets.runtime.tokenizing.subwords import MOST_SUBWORDS, learn_subwords
from fnets.runtime.tokenizing.tokenizer import (
    TOKENIZER_FILE,
    Tokenizer,
    are_known,
    extended,
    letters_of,
    parse_tokenizer,
)
