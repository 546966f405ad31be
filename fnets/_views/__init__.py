"""Showing things as text and as HTML. It takes plain values, and knows no other part of fnets."""

from fnets._views.html import (
    BLUE,
    ORANGE,
    block,
    count_cell,
    highlighted,
    html_table,
    scatter,
    sequences_table,
    shade,
    tag,
)
from fnets._views.progress import Progress, choose_progress
from fnets._views.text import format_score, format_scores, shortened, text_table
