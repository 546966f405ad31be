"""Showing things as text and as HTML. It takes plain values, and knows no other part of fnets."""

from fnets._views.html import block, html_table, sequences_table
from fnets._views.text import printable, shortened
