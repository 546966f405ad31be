"""From text to ids."""

from fnets.data._tokenizing.rules import is_mostly_unspaced, normalise_words, word_piece
from fnets.data._tokenizing.tokenizer import (
    TOKENIZER_FILE,
    Tokenizer,
    are_known,
    check_texts,
    extended,
    letters_of,
    parse_tokenizer,
)
