"""From files, folders, tables and lists to a Dataset."""

from fnets.data._reading.collect import known_spellings, mostly_distinct
from fnets.data._reading.lines import Lines, open_lines, suffix_of
from fnets.data._reading.read import read, read_like, read_records, read_rows, read_texts, records_of
from fnets.data._reading.source import Found
