"""From files to examples, and from text to ids, in NumPy on the host."""

from fnets.data._dataset import (
    IGNORED_TAG,
    UNNAMED,
    Columns,
    Dataset,
    LabelForm,
    by_example,
    checksums,
    columns_of,
    describe_labels,
    fingerprint,
    first_with_label,
    forms_of,
    input_hashes,
    label_counts,
    one_input,
    respelled,
    stacked,
    warn_of_overlap,
)
from fnets.data._imdb import fetch_imdb
from fnets.data._limits import MAX_LENGTH, Spool
from fnets.data._reading import (
    INPUTS,
    PAIR_NAMES,
    TASKS,
    BadCell,
    Found,
    cells_of,
    known_spellings,
    mostly_distinct,
    open_lines,
    parse_category,
    parse_frames,
    parse_number,
    read,
    read_like,
    read_records,
    read_texts,
    records_of,
    stream_rows,
    with_numbers,
    with_tokens,
)
from fnets.data._sample import sample
from fnets.data._splitting import Splitting
from fnets.data._tokenizing import (
    TOKENIZER_FILE,
    Tokenizer,
    are_known,
    check_texts,
    extended,
    is_mostly_unspaced,
    letters_of,
    parse_tokenizer,
    word_piece,
)
from fnets.data._vectors import read_vectors
from fnets.data._words import SplitText, text_and_offsets, word_offsets

__all__ = ["Dataset", "Tokenizer", "fetch_imdb", "read", "read_texts", "read_vectors", "sample", "word_offsets"]
