"""Showing things as text and as HTML. It takes plain values, and knows no other part of fnets."""

from fnets._views.charts import dot_opacity, scatter
from fnets._views.history import curves_by_score
from fnets._views.html import BLUE, ORANGE, block, count_cell, html_table, shade, tag
from fnets._views.marking import Mark, highlighted, marked
from fnets._views.progress import Progress, choose_progress
from fnets._views.sequences import sequences_table
from fnets._views.text import format_score, format_scores, is_share, shortened, text_table
