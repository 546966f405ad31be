"""From raw values to answers, without JAX: stored files, tokenizing, inputs, outputs, and a model over any backend.

It imports nothing else of fnets.
"""

from fnets.runtime.archive import (
    MISFITS,
    DamagedFile,
    OtherKind,
    damaged,
    misfit,
    name_of,
    stream_archive,
    write_archive,
)
from fnets.runtime.arrays import aligned_copy, aligned_zeros, dtype_named, pack_arrays, rebuild, unpack_arrays
from fnets.runtime.batches import (
    check_nesting,
    cut_into_chunks,
    example_sizes,
    join_examples,
    join_scores,
    running_totals,
    slice_examples,
    slice_sequences,
    starts_by_level,
)
from fnets.runtime.bundles import (
    ENTRY,
    PROCESSORS,
    WEIGHTS_FILE,
    WEIGHTS_SCOPE,
    IreeBackend,
    Shape,
    backend_for,
    choose_processors,
    iree_runtime,
    is_bundle,
    load_bundle,
    program_file,
    write_description,
)
from fnets.runtime.calling import as_names, call_by_name, declared, expect_count, from_known_keys, registered_in
from fnets.runtime.cells import (
    ROWS_AT_ONCE,
    SeveralCells,
    cells_of,
    ids_of,
    is_missing,
    parse_category,
    parse_frames,
    plain,
    spelling_key,
    without_closing_gaps,
)
from fnets.runtime.checks import UNKNOWN_SEQUENCE, Check, fill_message, raise_failure
from fnets.runtime.columns import UNNAMED, Columns
from fnets.runtime.encoding import (
    columns_in,
    encode_all,
    encode_examples,
    has_prompts,
    probes_of,
    with_dicts_read,
    with_prompt,
)
from fnets.runtime.files import (
    PathLike,
    cache_folder,
    check_folder,
    check_writable,
    file_checksum,
    write_atomically,
    write_folder_atomically,
)
from fnets.runtime.inputs import (
    ALL_NUMBERS,
    INPUTS,
    IS_CUT,
    Category,
    Characters,
    Date,
    Ids,
    Input,
    LanguageInput,
    Number,
    Prompts,
    Text,
    Vectors,
    Words,
    collecting_marks,
    each_sequence,
    joined_ids,
    kept_of_pair,
    marked_examples,
    share_table,
)
from fnets.runtime.iterating import in_groups, peek, peek_until
from fnets.runtime.joining import inputs_by_array, is_one_array, join_columns, stored_names
from fnets.runtime.language import (
    ASSISTANT,
    GENERATION_OPTIONS,
    Continuation,
    Generation,
    ScoringRequest,
    WritingRequest,
    as_requests,
    is_conversation,
    parse_conversation,
)
from fnets.runtime.limits import MAX_LENGTH, TooManyTokens, not_unicode, too_long
from fnets.runtime.lines import Lines, NotText, open_file, open_lines, suffix_of
from fnets.runtime.messages import (
    count_of,
    describe,
    expect_ordered,
    find_kind,
    first_line,
    hiding_values,
    import_extra,
    is_refusal,
    one_line,
    printable,
    refuse_foreign,
    show,
    show_all,
    show_path,
    suggest,
    warn_the_caller,
)
from fnets.runtime.migrate import (
    ARTIFACT_VERSION,
    CHECKPOINT_VERSION,
    DEFAULTS_FILE,
    INPUT_MODULES_IN_PICKLES,
    Contents,
    read_artifact,
    read_checkpoint,
)
from fnets.runtime.model import HostModel, reading_of
from fnets.runtime.notation import (
    PLAIN,
    ColumnReader,
    DateReader,
    Notation,
    NumberReader,
    is_number,
    is_time_alone,
    is_typed_number,
    parse_date,
    parse_number,
    says_missing,
    unit_of,
)
from fnets.runtime.outputs import (
    NOT_FINITE,
    SIMILARITIES,
    ClassOutput,
    EmbeddingOutput,
    GenerationOutput,
    LabelForm,
    LabelOutput,
    LanguageOutput,
    MatchOutput,
    MultilabelOutput,
    NotFinite,
    NumberOutput,
    Output,
    ScoredSpan,
    SequenceOutput,
    Span,
    TagOutput,
    TranscriptOutput,
    positive_label,
    refuse_not_finite,
    source_lengths,
    unit_rows,
)
from fnets.runtime.printed import (
    BadCell,
    annotation_in,
    is_blank,
    is_printed_list,
    printed_list,
    printed_words,
    structure_in,
    words_of,
)
from fnets.runtime.queries import Query
from fnets.runtime.ragged import (
    HostRagged,
    check_levels,
    check_offsets,
    is_ragged,
    map_scores,
    offsets_of,
    pad_offsets,
    round_up,
    select_sequences,
    token_counts,
)
from fnets.runtime.ranking import Ranked, can_rank, ranking_query
from fnets.runtime.resources import usable_cores, usable_memory
from fnets.runtime.scaling import learn_scaling, usual_range
from fnets.runtime.spool import Spool
from fnets.runtime.stored import input_files, stored_columns, stored_inputs, stored_kind, stored_output
from fnets.runtime.tag_schemes import (
    IGNORED_TAG,
    allowed_moves,
    parse_in_scheme,
    parse_tag,
    possible_schemes,
    scheme_breaches,
    spans_of_tags,
)
from fnets.runtime.tokenizing import (
    MOST_SUBWORDS,
    TOKENIZER_FILE,
    Tokenizer,
    check_texts,
    is_mostly_unspaced,
    learn_subwords,
    letters_of,
    normalise_words,
    parse_tokenizer,
    word_piece,
)
from fnets.runtime.words import UNSPACED, text_and_offsets, word_offsets

__all__ = ["HostModel", "HostRagged", "Output", "load_bundle", "stored_inputs", "stored_output"]
