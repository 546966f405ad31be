"""Artifacts: one file with a compiled function and its weights, which runs without the code that made it."""

from fnets._saved_models import load, save

__all__ = ["load", "save"]
