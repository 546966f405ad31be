"""What all of fnets stands on: the Ragged, checks on traced values, named trees and stored files."""

from fnets._core.arguments import (
    Batch,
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
    refuse_foreign,
    resize,
    round_up,
    sum_dtype,
    take_rows,
    widen,
)
from fnets._core.checks import Check, Checks, evaluate_checked, raise_failure, refuse, run_checked
from fnets._core.compat import (
    COMPILE_QUICKLY,
    RUN_ON_ONE_CORE,
    Jaxpr,
    backend_has_started,
    extend_collective_timeouts,
    jit_quickly,
    supported_options,
    xla_flags,
)
from fnets._core.files import PathLike, cache_folder, write_atomically
from fnets._core.messages import count_of, first_line, import_extra, show, show_all, show_path, suggest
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
)
from fnets._core.storage import RISING, Factors, Lookups, dictionary, encode_ids, is_among
from fnets._core.tracing import has_short_floats, listening, lookup, mark, name_value, note_of, read_rows
from fnets._core.trees import as_names, first_difference, matches, named_leaves, real_arrays, select, structure
