"""Examples that have been read: a `Dataset`, its storage, and the forms of its labels."""

from fnets._examples.dataset import (
    Dataset,
    by_example,
    checksums,
    columns_of,
    describe_labels,
    fingerprint,
    first_with_label,
    forms_of,
    input_digests,
    input_hashes,
    label_counts,
    one_input,
    repeats_a_label,
    respelled,
    stacked,
    warn_of_overlap,
    with_hard_labels,
    with_labels,
    with_numbers,
    with_tokens,
    without_guessed_kinds,
)
from fnets._examples.labels import (
    check_target_counts,
    describe_respelling,
    known_spellings,
    mostly_distinct,
    parse_label_names,
    parse_targets,
    parse_tokens,
    respell,
    target_cells,
)
from fnets._examples.pairs import PAIR_NAMES, pair_names
from fnets._examples.stores import Store, StoredForm, end_to_end, pack_frames
