"""What all of fnets stands on: the Ragged, checks on traced values, named trees and stored files."""

from fnets._core.arguments import (
    Batch,
    Form,
    Pooled,
    as_pooled,
    expect_array,
    expect_batch,
    expect_count,
    expect_integers,
    expect_rate,
    one_per_sequence,
    row_shape,
    sequence_width,
    width_of,
)
from fnets._core.arrays import (
    Array,
    Size,
    as_integers,
    as_numbers,
    ceil_div,
    common_dtype,
    describe,
    iota,
    is_array,
    is_float,
    is_static,
    is_traced,
    keep_rows,
    offsets_of,
    once,
    owners,
    pad_offsets,
    per_column,
    per_row,
    resize,
    round_up,
    sum_dtype,
    take_rows,
    widen,
)
from fnets._core.checks import refuse
from fnets._core.compat import creates_linen_parameter, vary, varying_axes
from fnets._core.files import PathLike, cache_folder, write_atomically
from fnets._core.messages import count_of, import_extra, show, show_all, show_path, suggest
from fnets._core.ragged import (
    Ragged,
    aligned,
    capacity,
    distinct_rows,
    expect_ragged,
    is_dictionary,
    is_ragged,
    is_real,
    jit_stored,
    map_rows,
    select_sequences,
    sequence_at,
    store_of,
    take_tokens,
    token_counts,
    zero_unused_rows,
)
from fnets._core.storage import RISING, Factors, Lookups, dictionary, is_among
from fnets._core.tracing import lookup, name_value
from fnets._core.trees import matches, named_leaves, select, structure
