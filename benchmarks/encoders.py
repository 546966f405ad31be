"""Pretrained encoders beside Transformers on PyTorch: python benchmarks/encoders.py [step] [embedding] [agreement]"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np
from corpus import DATA
from pages import publish
from race import ALLOCATOR, HERE, environment

import fnets
from fnets.training import Batches

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MAX_LENGTH = 512  # Where contenders/with_transformers.py cuts a text.
SIZES = (4, 16)  # Of Transformers' batches when it embeds.
FAMILIES = [
    MINILM,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilroberta-base",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
]


class Peer:
    def __init__(self, process, clock):
        self._process, self.clock = process, clock

    def seconds(self, function, *arguments):
        print(json.dumps([function, arguments, self.clock.__name__]), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("@"):
                return float(line[1:])
        raise RuntimeError("Transformers failed; its message is above.")


def agreement(peer, reviews):
    """One batch of mixed lengths, from an empty text to one that is cut."""
    texts = [
        "",
        "Fine.",
        "Zoë's café: 你好 [SEP] unaffable!",
        reviews.texts[0][:400],
        max(reviews.texts[:200], key=len),
    ]
    rows = [["model", "hidden states", "embeddings, probabilities or scores"]]
    for name in FAMILIES:
        model = fnets.pretrained(name, max_length=MAX_LENGTH)
        sides = [texts, texts[::-1]][: len(model.inputs)]
        with tempfile.TemporaryDirectory() as folder:
            peer.seconds("outputs", name, sides, model.task != "embed", f"{folder}/theirs.npz")
            theirs = dict(np.load(f"{folder}/theirs.npz"))
        ids, run = tuple(map(model.tokenizer.encode, sides)), jax.jit(model.module.apply, static_argnames="method")
        states = run({"params": model.params}, ids, method="hidden_states")
        scores = model.scores(list(zip(*sides, strict=True)) if sides[1:] else texts)
        scores = scores / np.linalg.norm(scores, axis=1, keepdims=True) if model.task == "embed" else scores
        ours = {"states": np.asarray(states.values)[: states.lengths.sum()], "scores": scores}
        rows.append([f"`{name}`", *(f"{np.abs(ours[key] - theirs[key]).max():.1e}" for key in ours)])
        print(rows[-1], "of states up to", np.abs(theirs["states"]).max(), flush=True)
    publish("agreement", rows)
    if not max(float(cell) for row in rows[1:] for cell in row[1:]) < 1e-4:
        raise SystemExit("That is more than 1e-4.")


def step(peer, reviews, options):
    """An epoch of `fit`, then the same batches in Transformers. Both use Adam, clipping and dropout of 0.1."""
    size, count = 16, options.batches
    data = reviews[: size * count]
    module = fnets.models.Encoder.from_pretrained(MINILM)
    ids = fnets.recipes.recipe_for(module).tokenizer().encode(data.texts)
    source, times, began = Batches(ids, batch_size=size), [], [0.0]

    def take_turn(model):
        ours = peer.clock() - began[0]
        parts = [data[which] for which in source.plan(len(times))]
        batches = [(list(part.texts), list(map(model.labels.index, part.labels))) for part in parts]
        theirs = peer.seconds("train", MINILM, batches if times else batches[:1])
        times.append((ours / count, theirs / count))
        began[0] = peer.clock()

    settings = {"batch_size": size, "valid_fraction": 0, "progress": False}
    fnets.fit(module, data, epochs=1 + options.rounds, on_epoch=take_turn, **settings)
    return f"a fine-tuning step on {size} random reviews", times[1:]


def embedding(peer, reviews, options):
    """From raw texts to vectors. Transformers gets whichever batch size suits it best."""
    texts, model, times = list(reviews.texts[: options.texts]), fnets.pretrained(MINILM, max_length=MAX_LENGTH), []
    model.embed(texts)
    peer.seconds("embed", MINILM, texts[:4], 4)
    for _ in range(options.rounds):
        start = peer.clock()
        model.embed(texts)
        times.append((peer.clock() - start, *(peer.seconds("embed", MINILM, texts, size) for size in SIZES)))
    best = int(np.median(times, 0)[1:].argmin())
    title = f"embedding {len(texts)} reviews; Transformers in length-sorted batches of {SIZES[best]}"
    return title, [(ours, theirs[best]) for ours, *theirs in times]


def publish_times(results):
    rows = [["MiniLM on IMDB, cut at 512 tokens", "fnets", "Transformers", "speed-up (range)"]]
    for title, times in results:
        (ours, theirs), ratios = np.median(times, 0), [b / a for a, b in times]
        speed_up = f"{theirs / ours:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([title, f"{ours:.2f} s", f"{theirs:.2f} s", speed_up])
    publish("encoders", rows)


def main():
    parts = ("step", "embedding", "agreement")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, default=2, help="training steps in a round")
    parser.add_argument("--texts", type=int, default=96, help="reviews to embed in a round")
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, for a busy machine")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    fnets.parallel.keep_memory()
    fnets.parallel.get_places()
    warnings.filterwarnings("ignore", ".*that the encoder reads at once")
    reviews = fnets.read(Path(DATA, "imdb", "train.csv.gz"))
    reviews = reviews[np.random.default_rng(0).permutation(len(reviews))]
    python = environment("torch", sys.executable, "torch==2.13.0", "numpy", "transformers==5.27.1")
    command, pipes = [python, HERE / "contenders" / "with_transformers.py"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipes, stdout=pipes, text=True, env=os.environ | ALLOCATOR) as process:
        peer = Peer(process, time.process_time if options.cpu_time else time.perf_counter)
        wanted = options.parts or parts
        if timed := [part for part in (step, embedding) if part.__name__ in wanted]:
            publish_times([part(peer, reviews, options) for part in timed])
        if "agreement" in wanted:  # Last, since it ends the run if it fails.
            agreement(peer, reviews)


if __name__ == "__main__":
    main()
