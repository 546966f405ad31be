"""Finding the files that a pretrained net was made from."""

import os
from typing import Any

from fnets.runtime import show


def revision_to_read(net: Any) -> str | None:
    """The revision of the net's `source`, after checking that it has a source which can be found."""
    kind = type(net).__name__
    if net.source is None:
        raise ValueError(f"This {kind} has no source of weights. Make it with {kind}.from_pretrained(name).")
    revision = net.commit or net.revision
    if revision is None and "/" not in net.source and not os.path.isdir(net.source):  # An artifact keeps no path.
        raise FileNotFoundError(
            f"This {kind} came from a folder called {show(net.source)}, and does not know where that is. To train "
            f"a saved model further, pass start_from=model. To start again, use {kind}.from_pretrained(folder)."
        )
    return revision
