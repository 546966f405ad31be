"""The program of benchmarks/attention_program.py, on a few short texts."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import fnets


@pytest.mark.slow
def test_the_attention_program_learns(tmp_path):
    program = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "attention_program.py"))
    rng = np.random.default_rng(0)
    (tmp_path / "words.txt").write_text("good\nbad\nfilm\nplot\n")
    for name in ("train", "test"):
        rows = [
            " ".join([*rng.choice(["film", "plot", "unlisted"], rng.integers(3)), label]) + f",{label}"
            for label in ["good", "bad"] * 10
        ]
        (tmp_path / f"{name}.csv").write_text("\n".join(["text,label", *rows]) + "\n")

    trainer = program["Trainer"](tmp_path / "words.txt", ["bad", "good"], 0.1)
    train, test = (trainer.encode(fnets.read(tmp_path / f"{name}.csv")) for name in ("train", "test"))
    assert trainer.tokenizer.vocabulary == ["good", "bad", "film", "plot", "<unk>"]
    assert list(program["train"](trainer, train, test, passes=8, batch_size=10))[-1] == 1

    heavy = program["heavy_batch"](train)
    assert heavy["words"].lengths[:8].tolist() == [4096] * 8 and len(heavy["words"]) == len(heavy["label"])
