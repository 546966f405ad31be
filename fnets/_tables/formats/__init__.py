"""The formats of files. Each file here that defines `FORMATS` adds those to what `fnets.read` takes."""

from fnets._tables.formats.base import Format, known_formats
