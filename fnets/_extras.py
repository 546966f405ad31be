"""Importing the packages that only an extra installs."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say that `purpose` needs the extra of that name."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(
            f"{purpose} needs {module.split('.')[0]}, which comes with the extra '{extra}'. "
            f'In the fnets checkout, run: pip install ".[{extra}]"'
        ) from None
