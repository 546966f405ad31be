"""The first two steps of reading: a format gives a `Table`, and its columns are chosen. Nothing here knows a task."""

from fnets._tables.columns import choose_columns, unchosen
from fnets._tables.items import table_of_items
from fnets._tables.names import CONVERSATION_NAMES, WORD_NAMES, is_name_of_a_text, key_of
from fnets._tables.objects import numbered
from fnets._tables.opening import is_file, open_table
from fnets._tables.options import ALL_COLUMNS, ColumnName, FileOptions, Query, Wanted
from fnets._tables.prodigy import SomeSpans
from fnets._tables.table import AbsentCell, Choice, Notices, Row, Table, labelled_texts, rows_of
