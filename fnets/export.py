"""Artifacts: one file with a compiled function and its weights, which runs without the code that made it.

`save` and `load` are for a trained model. Any other pure function of parameters and named inputs goes this way:

>>> import tempfile
>>> import numpy as np
>>> from fnets import Ragged, ops
>>> def total(params, prices):
...     return ops.sequence_pool(prices, "sum") * params["tax"]
>>> with tempfile.TemporaryDirectory() as folder:
...     example = Ragged.from_sequences([[1.0], [2.0, 3.0]])
...     save_function(total, {"tax": np.float32(1.5)}, f"{folder}/total.fnets", inputs={"prices": example})
...     loaded = load_function(f"{folder}/total.fnets")
>>> loaded(prices=[[2.0, 4.0], [], [10.0]]).tolist()
[9.0, 0.0, 15.0]
"""

from fnets._export import Function, inspect, load_function, read_params, save_function, write_stablehlo
from fnets.inference import load, save, to_transformers, write_bundle

__all__ = [
    "Function",
    "inspect",
    "load",
    "load_function",
    "read_params",
    "save",
    "save_function",
    "to_transformers",
    "write_bundle",
    "write_stablehlo",
]
