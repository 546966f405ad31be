"""Check that bundles agree with fnets, in a new environment that has only their requirements.

It trains each built-in net briefly on synthetic data, so that every task but "generate" occurs.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import numpy as np

import fnets
from fnets import models

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.export.specimens import assert_same_records

TOLERANCE = 1e-4
FEW_TOKENS = 64  # One shape holds them, so there is a third as much to compile.
ALWAYS_WHOLE = ("Ngram", "Encoder")
REVIEWS = fnets.data.sample("train")[:128]
TEXTS = ["", "Zoë liked the film", "good", *(text[:60] for text in fnets.data.sample("test").texts[:20])]
KINDS = {
    "review text": "text",
    "code": "characters",
    "price": "number",
    "shop": "category",
    "clicks": "ids",
    "trace": "vectors",
}


class UntrainedEncoder(models.Encoder):
    """The encoder's graph with nothing to download."""


class UntrainedEncoderRecipe(fnets.recipes.Recipe, net=UntrainedEncoder):
    """The default recipe, which reads no published files."""


def fit(module, data, **options):
    return fnets.fit(module, data, epochs=1, valid_fraction=0, devices=1, progress=False, **options)


def mixed_rows(count, seed):
    """Rows with an input of each kind. Some are missing or empty, and another seed has other categories."""
    rng = np.random.default_rng(seed)
    return [
        {
            "review text": text[:60],
            "code": "abé"[: number % 4],
            "price": rng.normal(50, 9) if number % 5 else None,
            "shop": f"shop {number % 3 + seed}",
            "clicks": rng.integers(0, 4, number % 3).tolist(),
            "trace": rng.normal(size=(number % 7, 2)).tolist(),
            "label": rng.normal(),
        }
        for number, text in enumerate(REVIEWS.texts[:count])
    ]


def ngram():
    return fit(models.Ngram(), REVIEWS).with_threshold(0.9), [*TEXTS, "the " * 4096]


def bow():
    pairs = [(text, text[:40]) for text in dict.fromkeys(REVIEWS.texts)]
    return fit(models.BOW(), pairs, task="match"), TEXTS


def cnn():
    data = [(text, [label, "long"] if len(text) > 90 else [label]) for text, label in REVIEWS]
    return fit(models.CNN(), data, task="multilabel").with_threshold({"long": 0.1}), TEXTS


def lstm():
    return fit(models.LSTM(), [(text, float(len(text))) for text in REVIEWS.texts], task="regress"), TEXTS


def gru():
    return fit(models.GRU(), REVIEWS).with_min_confidence(0.99), TEXTS


def attention():
    return fit(models.Attention(), REVIEWS), TEXTS


def tagger():
    sentences = [text.split()[:12] for text in REVIEWS.texts]
    data = [(words, ["B-LONG" if len(word) > 5 else "O" for word in words]) for words in sentences]
    return fit(models.Tagger(), data).with_span_confidence(), TEXTS


def tcn():
    rng = np.random.default_rng(0)
    waves = [rng.normal(size=(8 + number % 9, 2)).tolist() for number in range(40)]
    data = fnets.read([(wave, "a b") for wave in waves], task="transcribe")
    return fit(models.TCN(depth=2), data), [*waves[:9], []]


def tabular():
    return fit(None, mixed_rows(128, 0), task="regress", inputs=KINDS), mixed_rows(12, 1)


def encoder():
    sizes = {"vocab_size": 500, "width": 32, "depth": 2, "heads": 2, "hidden": 64, "cls_id": 498, "sep_id": 499}
    model = fit(UntrainedEncoder(**sizes), REVIEWS, vocab_size=498, learning_rate=1e-3)
    return model, [*TEXTS, "the plot was not dull " * 30, "good " * 4096]


JOBS = {
    "Ngram": ngram,
    "BOW": bow,
    "CNN": cnn,
    "LSTM": lstm,
    "GRU": gru,
    "Attention": attention,
    "Tagger": tagger,
    "TCN": tcn,
    "Tabular": tabular,
    "Encoder": encoder,
}


def make_environment(folder, requirements):
    uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    python = folder / "bin/python"
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, folder], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", python, "--requirement", requirements], check=True)
    for package in ("jax", "fnets"):
        if not subprocess.run([python, "-I", "-c", f"import {package}"], capture_output=True).returncode:
            sys.exit(f"The new environment has {package}, so it would prove nothing.")


def predicted(command, examples, folder):
    rows = [example if isinstance(example, dict) else {"text": example} for example in examples]
    (folder / "examples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    result = subprocess.run([*command, "predict", folder / "examples.jsonl", "--json"], capture_output=True, text=True)
    if result.returncode or not all(line.startswith("fnets: warning") for line in result.stderr.splitlines()):
        sys.exit(result.stderr)
    return list(map(json.loads, result.stdout.splitlines()))


def served(command, examples):
    with subprocess.Popen([*command, "serve", "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://\S+", server.stderr.readline())[0]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"{address}/predict", json.dumps({"inputs": examples}).encode()) as response:
                outputs = json.load(response)["outputs"]
        finally:
            server.terminate()
        log = server.stderr.read()
    if server.returncode or not log.endswith("fnets: stopped\n"):
        sys.exit(log)
    return outputs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(JOBS))
    parser.add_argument("--whole", action="store_true", help="compile every net for 4,096 tokens")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for net in options.nets:
            model, examples = JOBS[net]()
            fnets.save(model, folder / "model.fnets", platforms=["cpu"])
            max_tokens = 4096 if options.whole or net in ALWAYS_WHOLE else FEW_TOKENS
            fnets.export.write_bundle(folder / "model.fnets", folder / "bundle", max_tokens=max_tokens)
            if not (folder / "environment").exists():
                make_environment(folder / "environment", folder / "bundle/requirements.txt")
            command = [folder / "environment/bin/python", "-I", folder / "bundle"]
            expected = model.records(examples)
            assert_same_records(predicted(command, examples, folder), expected, TOLERANCE)
            assert_same_records(served(command, examples), expected, TOLERANCE)
            print(f"{net}, for the task {model.task!r}, agrees in predict and in serve.", flush=True)


if __name__ == "__main__":
    main()
