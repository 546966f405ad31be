"""From files, folders, tables and lists to a Dataset."""

from fnets.data._reading.lines import Lines, open_lines, suffix_of
from fnets.data._reading.read import read, read_texts


from fnets.data._reading.read import read_rows
