"""Record what a release offers and stores, in a folder beside this file that is named after its version.

    python tests/compatibility/record.py CHECKOUT

CHECKOUT is a checkout of that release. Run this under the oldest JAX that the release supports.
"""

import importlib
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent


def examples_of(checkout):
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    found = {page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M) for page in pages}
    return {name: "\n".join(blocks).splitlines() for name, blocks in found.items() if blocks}


def record_run(fnets, runs, name, target):
    """The finished model, and the checkpoint that was the newest when the second epoch ended."""
    with tempfile.TemporaryDirectory() as folder:

        def keep_checkpoint(model):
            if len(model.history) == 2:
                shutil.copy(max(Path(folder).glob("run/*.checkpoint")), target / f"{name}.checkpoint")

        model = runs.train(name, Path(folder), on_epoch=keep_checkpoint)
    fnets.save(model, target / f"{name}.fnets", platforms=["cpu"])
    return {"answers": runs.answers(model), "losses": [epoch["loss"] for epoch in model.history]}


def main(checkout):
    sys.path.insert(0, str(checkout))
    fnets, runs, surface = map(importlib.import_module, ("fnets", "runs", "surface"))
    target = HERE / fnets.__version__
    target.mkdir()
    results = {name: record_run(fnets, runs, name, target) for name in runs.RUNS}
    with tempfile.TemporaryDirectory() as folder:
        embedder = fnets.pretrained(runs.write_bert(Path(folder, "bert")))
    fnets.save(embedder, target / "embedder.fnets", platforms=["cpu"])
    results["embedder"] = {"answers": runs.answers(embedder)}
    inputs = {"ids": fnets.Ragged.from_sequences([[1]]), "scale": np.ones(1, np.float32)}
    table = np.array([[1, 6], [5, 2], [3, 4]], np.float32)
    fnets.export.save_function(runs.function, {"table": table}, target / "function.fnets", inputs=inputs)
    for name, content in (("results", results), ("surface", surface.surface()), ("examples", examples_of(checkout))):
        (target / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
