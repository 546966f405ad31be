"""What all of fnets stands on: the Ragged, checks on traced values, named trees and stored files."""

from fnets._core.adapters import LORA_DOWN, LORA_SCALE, LORA_UP, with_adapters, with_adapters_merged
from fnets._core.alignment import entry_flags, sequence_at
from fnets._core.arguments import (
    Batch,
    Pooled,
    RaggedOrArray,
    as_pooled,
    expect_array,
    expect_batch,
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
    ceil_div,
    common_dtype,
    iota,
    is_array,
    is_float,
    is_static,
    is_traced,
    keep_rows,
    once,
    owners,
    per_column,
    per_row,
    resize,
    round_coarsely,
    spread,
    sum_dtype,
    take_rows,
    unit_length,
    widen,
)
from fnets._core.checks import Checks, either, refuse, spoil
from fnets._core.comparing import COARSE_TOLERANCE, TOLERANCE, first_difference, has_nan, real_arrays
from fnets._core.compat import (
    COMPILE_FULLY,
    COMPILE_LIGHTLY,
    COMPILE_QUICKLY,
    RUN_ON_ONE_CORE,
    Equation,
    Jaxpr,
    MissingInJax,
    backend_has_started,
    creates_linen_parameter,
    extend_collective_timeouts,
    inner_jaxprs,
    makes_linen_key,
    share_a_trace,
    supported_options,
    tracing_settings,
    unstable,
    vary,
    varying_axes,
    xla_flags,
)
from fnets._core.compiling import SharedJit, forget_compilations, jit_quickly
from fnets._core.conversions import as_int32, as_integers, as_numbers, expect_exact, expect_fits_jax
from fnets._core.derivatives import with_derivatives
from fnets._core.gathering import call_apart, evaluate_apart, evaluate_checked, has_checks, run_checked
from fnets._core.libraries import (
    buffer_names,
    draw_counters,
    has_drawn,
    hide_static,
    show_static,
    with_new_draws,
    without_dropout,
)
from fnets._core.logits import as_logits, has_softmax_as_logits, squashing
from fnets._core.modules import (
    call_signature,
    evaluate_module,
    fields_of,
    fill_fields,
    in_mode,
    is_module,
    train_module,
)
from fnets._core.object_nets import ObjectNet, as_net, holds_its_parameters, name_of_net
from fnets._core.ragged import (
    Ragged,
    align,
    aligned,
    capacity,
    distinct_rows,
    expect_ragged,
    is_derivative,
    is_dictionary,
    is_real,
    jit_stored,
    map_rows,
    store_of,
    take_tokens,
    zero_unused_rows,
)
from fnets._core.records import digest_of, plain_json, without_folders
from fnets._core.spoiling import grouped_like, spoil_even_if_empty, spoil_sequences
from fnets._core.storage import RISING, Activation, Factors, Lookups, dictionary, encode_ids, is_among
from fnets._core.tracing import (
    equations,
    has_short_floats,
    is_listened_to,
    listening,
    lookup,
    mark,
    name_value,
    note_of,
    read_rows,
    when_traced,
)
from fnets._core.trees import matches, named_leaves, select, structure, with_leaves
from fnets._core.weights import (
    Nesting,
    Weights,
    copy_to_host,
    filled_like,
    is_key,
    shape_difference,
    stored_params,
    unpack_weights,
)
