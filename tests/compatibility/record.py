"""Record what a release offers and stores, in a folder beside this file that is named after its version.

    python tests/compatibility/record.py CHECKOUT

CHECKOUT is a checkout of that release. Run this under the oldest JAX that the release supports.
"""

import importlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent


def keeping_a_checkpoint(folder, path):
    """A hook that copies the checkpoint that is the newest when the second epoch ends."""

    def keep(model_or_state):
        if len(model_or_state.history) == 2:
            shutil.copy(max(Path(folder).glob("run/*.checkpoint")), path)

    return keep


def record_run(fnets, runs, name, target):
    with tempfile.TemporaryDirectory() as folder:
        model = runs.train(name, Path(folder), on_epoch=keeping_a_checkpoint(folder, target / f"{name}.checkpoint"))
    fnets.save(model, target / f"{name}.fnets", platforms=["cpu"])
    return {
        "answers": runs.answers(model, name),
        "losses": [epoch["loss"] for epoch in model.history],
        "thresholds": model.thresholds,
    }


def record_trainer(runs, target):
    with tempfile.TemporaryDirectory() as folder:
        state = runs.train_a_loss(Path(folder), hooks=[keeping_a_checkpoint(folder, target / "trainer.checkpoint")])
    return {name: array.tolist() for name, array in state.params.items()}


def main(checkout):
    sys.path[:0] = [str(checkout), str(HERE.parent)]
    fnets, runs, manual = map(importlib.import_module, ("fnets", "runs", "manual"))
    target = HERE / fnets.__version__
    target.mkdir()
    results = {name: record_run(fnets, runs, name, target) for name in runs.RUNS}
    with tempfile.TemporaryDirectory() as folder:
        embedder = fnets.pretrained(runs.write_bert(Path(folder, "bert")))
    fnets.save(embedder, target / "embedder.fnets", platforms=["cpu"])
    results["embedder"] = {"answers": runs.answers(embedder, "embedder")}
    inputs = {"ids": fnets.Ragged.from_sequences([[1]]), "scale": np.ones(1, np.float32)}
    table = np.array([[1, 6], [5, 2], [3, 4]], np.float32)
    fnets.export.save_function(runs.function, {"table": table}, target / "function.fnets", inputs=inputs)
    examples = {page.name: manual.examples_in(page) for page in manual.pages_of(checkout)}
    recorded = {
        "results": results,
        "trainer": record_trainer(runs, target),
        "names": manual.names_in_the_reference(checkout),
        "examples": {name: lines for name, lines in examples.items() if lines},
    }
    for name, content in recorded.items():
        (target / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
