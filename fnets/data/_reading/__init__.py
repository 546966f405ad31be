"""From files, folders, tables and lists to a Dataset."""

from fnets.data._reading.cells import parse_category, parse_frames, parse_number
from fnets.data._reading.collect import with_numbers, with_tokens
from fnets.data._reading.doubts import mostly_distinct
from fnets.data._reading.lines import Lines, open_lines, suffix_of
from fnets.data._reading.options import INPUTS, TASKS
from fnets.data._reading.pairs import PAIR_NAMES
from fnets.data._reading.read import read, read_like, read_records, read_texts, records_of, stream_rows
from fnets.data._reading.source import BadCell, Found
from fnets.data._reading.spelling import known_spellings
from fnets.data._reading.tables import cells_of
