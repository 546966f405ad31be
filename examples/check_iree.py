"""Check that predict_with_iree.py, in an environment without JAX, agrees with fnets.

Run it with the Python that has fnets. It trains each built-in model briefly on synthetic data, and makes the other
environment with uv.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import fnets

EXAMPLE = Path(__file__).with_name("predict_with_iree.py")
TOLERANCE = 1e-4
CAPACITY = 256
KINDS = {
    "review text": "text",
    "code": "characters",
    "price": "number",
    "shop": "category",
    "clicks": "ids",
    "trace": "vectors",
}


class UntrainedEncoder(fnets.models.Encoder):
    """The encoder's graph with nothing to download."""


class UntrainedEncoderRecipe(fnets.recipes.Recipe, net=UntrainedEncoder):
    """The default recipe, which reads no published files."""


def make_environment(folder):
    """A new environment with what the example needs. Returns its Python."""
    uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, folder], check=True)
    python = Path(folder, "bin", "python")
    packages = ["iree-base-compiler>=3.14", "iree-base-runtime>=3.14", "safetensors", "tokenizers"]
    install = [uv, "pip", "install", "--quiet", "--python", python]
    subprocess.run([*install, *packages], check=True)
    subprocess.run([*install, "--no-deps", "--editable", EXAMPLE.resolve().parents[1]], check=True)
    return python


def mixed_rows(count, seed):
    """Synthetic rows with an input of each kind. Some are missing or empty, and another seed has other categories."""
    rng = np.random.default_rng(seed)
    return [
        {
            "review text": text,
            "code": "abé"[: number % 4],
            "price": rng.normal(50, 9) if number % 5 else None,
            "shop": f"shop {number % 3 + seed}",
            "clicks": rng.integers(0, 4, number % 3).tolist(),
            "trace": rng.normal(size=(number % 7, 2)).tolist(),
            "label": rng.normal(),
        }
        for number, text in enumerate(fnets.data.sample("train").texts[:count])
    ]


def train(name):
    if name == "Tabular":
        return fnets.fit(
            None,
            mixed_rows(256, 0),
            task="regress",
            inputs=KINDS,
            epochs=1,
            valid_fraction=0,
            devices=1,
            progress=False,
        )
    data, options = fnets.data.sample("train")[:256], {}
    if name == "Encoder":
        module = UntrainedEncoder(vocab_size=500, width=32, depth=2, heads=2, hidden=64, cls_id=498, sep_id=499)
        options = {"vocab_size": 498, "learning_rate": 1e-3}
    elif name == "Seq2Seq":
        module = fnets.models.Seq2Seq(architecture="transformer", width=16, depth=1, heads=2)
        data, options = [(text, " ".join(text.split()[:3])) for text in data.texts], {"task": "generate"}
    else:
        module = getattr(fnets.models, name)()
    if name == "Tagger":
        sentences = [text.split()[:12] for text in data.texts]
        data = [(words, ["B-LONG" if len(word) > 5 else "O" for word in words]) for words in sentences]
    return fnets.fit(module, data, epochs=1, valid_fraction=0, devices=1, progress=False, **options)


def records(command, texts):
    lines = subprocess.run(command, input="\n".join(texts) + "\n", stdout=subprocess.PIPE, encoding="utf-8", check=True)
    return [json.loads(line) for line in lines.stdout.splitlines()]


def compare(name, python, folder):
    """The difference in each probability or value. An example whose label, tags or tokens differ counts as 1."""
    artifact, plain = folder / f"{name}.fnets", folder / name
    model = train(name)
    if name == "Ngram":
        model = model.with_threshold(0.9)
    fnets.save(model, artifact, platforms=["cpu"])
    fnets.export.write_stablehlo(artifact, plain, capacity=CAPACITY)
    texts = fnets.data.sample("test").texts[:12]
    if name == "Tagger":
        texts = [text[:150] for text in texts]
    else:
        texts = [*texts, "good " * CAPACITY, "the plot was not dull " * 30]
    texts = ["", "Zoë liked the film", "good", *texts]
    if name == "Tabular":
        texts = mixed_rows(12, 1)
    expected = model.records(texts)
    if name == "Tabular":
        texts = list(map(json.dumps, texts))
    found = records([python, EXAMPLE, plain], texts)
    if not len(expected) == len(found) == len(texts):
        sys.exit(f"{name}: {len(texts)} texts gave {len(expected)} results in fnets and {len(found)} in IREE.")
    if key := {"Tagger": "tags", "Seq2Seq": "text"}.get(name):
        return [float(ours[key] != theirs[key]) for ours, theirs in zip(expected, found, strict=True)]
    if name == "Tabular":
        return [abs(ours["value"] - theirs["value"]) for ours, theirs in zip(expected, found, strict=True)]
    pairs = ((ours["probabilities"], theirs["probabilities"]) for ours, theirs in zip(expected, found, strict=True))
    differences = [abs(ours[label] - theirs[label]) for ours, theirs in pairs for label in ours]
    return differences + [float(ours["label"] != theirs["label"]) for ours, theirs in zip(expected, found, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=fnets.models.__all__, help="classes of fnets.models")
    parser.add_argument("--python", help="of an environment that has IREE already")
    options, failed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as folder:
        python = options.python or make_environment(Path(folder, "environment"))
        for package in ("jax", "flax"):
            if not subprocess.run([python, "-I", "-c", f"import {package}"], capture_output=True).returncode:
                sys.exit(f"{python} has {package}, so it would prove nothing.")
        for name in options.models:
            differences = compare(name, python, Path(folder))
            agrees = all(difference <= TOLERANCE for difference in differences)
            print(f"{name:<10} {'agrees' if agrees else 'DIFFERS'}, by at most {max(differences):.1e}", flush=True)
            failed |= not agrees
    sys.exit(failed)


if __name__ == "__main__":
    main()
