"""Pretrained language models beside their peers: python benchmarks/language.py [speed] [agreement] [accuracy] [e2e]

The first run installs the peers under benchmarks/.peers/. llama.cpp joins in if `llama-bench` is on the PATH.
"""

import argparse
import collections
import contextlib
import csv
import gzip
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from corpus import DATA
from pages import publish
from race import Contender, environment

from fnets.metrics import BLEU
from fnets.training import Batches

SMOL = "HuggingFaceTB/SmolLM2-135M"
MODELS = ["distilbert/distilgpt2", "openai-community/gpt2", SMOL, f"{SMOL}-Instruct"]
MODELS += ["google-t5/t5-small", "google/flan-t5-small"]
PACKAGES = ("torch==2.13.0", "numpy", "transformers==5.27.1", "peft", "ctranslate2", "gguf")
ONEDNN = {"onednn": True}
TRANSFORMERS = {"Transformers": {}, "Transformers, patched for oneDNN": ONEDNN}


def rows_of(name, count=None):
    """All rows of a data set, or so many at random."""
    with gzip.open(DATA / f"{name}.csv.gz", "rt", newline="") as file:
        rows = list(csv.reader(file))[1:]
    if count is None:
        return rows
    return [rows[number] for number in np.random.default_rng(0).permutation(len(rows))[:count]]


def race(job, peers=(ONEDNN,), rounds=0):
    """For fnets and each peer, what each round reported. They take turns, each in a process of its own.

    A peer is a dict of its changes to the job.
    """
    sides = [("fnets_language", job, sys.executable)]
    sides += [("peers_language", job | peer, environment("torch", sys.executable, *PACKAGES)) for peer in peers]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        contenders = []
        for tool, own, python in sides:
            path = Path(folder, f"{tool}.json")
            path.write_text(json.dumps(own))
            contenders.append(Contender(stack, tool, {"file": str(path)}, python))
        reports = [[contender.result] for contender in contenders]
        for _ in range(rounds):
            for contender, own in zip(contenders, reports, strict=True):
                contender.run()
                own.append(contender.result)
    return reports


def piqa_job(rows):
    """As lm-evaluation-harness asks."""
    prompts = [f"Question: {goal}\nAnswer:" for goal, *_ in rows]
    continuations = [[f" {first}", f" {second}"] for _, first, second, _ in rows]
    return {"part": "scoring", "model": SMOL, "prompts": prompts, "continuations": continuations}


def training_job(part, model, pairs, **settings):
    """The peer gets the batches that `fit` will draw."""
    batches = Batches(np.arange(len(pairs)), batch_size=settings["batch_size"])
    plans = [[batch.tolist() for batch in batches.plan(epoch)] for epoch in range(settings["epochs"])]
    settings |= {"schedule": "linear", "warmup": 0.05, "clip": 1.0}
    return {"part": part, "model": model, "pairs": pairs, "settings": settings, "batches": plans}


def speed_races(rounds):
    """Each with its title, its job, and its peers by name."""
    reviews = [text.split() for text, _ in rows_of("imdb/train", 32)]
    lengths = np.geomspace(5, 200, len(reviews)).astype(int)
    prompts = [" ".join(words[:length]) for words, length in zip(reviews, lengths, strict=True)]
    one = {"part": "writing", "model": SMOL, "prompts": prompts[12:13], "max_tokens": 128, "beam": 1, "sizes": [1]}
    others = {"llama.cpp": {"part": "llama_cpp"}} if shutil.which("llama-bench") else {}
    yield "one prompt, 128 new tokens", one, TRANSFORMERS | others
    many = one | {"prompts": prompts, "max_tokens": 64, "sizes": [16, 32]}
    yield "32 prompts of 5 to 200 words, 64 new tokens each", many, TRANSFORMERS
    yield "scoring 200 questions of PIQA", piqa_job(rows_of("piqa/valid", 200)) | {"sizes": [16]}, TRANSFORMERS
    pairs = [(f"Question: {row[0]}\nAnswer:", f" {row[1 + int(row[3])]}") for row in rows_of("piqa/valid", 80)]
    steps = training_job("steps", SMOL, pairs, lora=8, batch_size=8, epochs=1 + rounds, learning_rate=5e-4)
    yield "10 LoRA steps on random batches of 8 from PIQA", steps, TRANSFORMERS
    sources = [f"translate English to German: {english}" for _, english in rows_of("multi30k/test", 200)]
    search = one | {"model": "google-t5/t5-small", "prompts": sources, "max_tokens": 64, "beam": 4, "sizes": [16, 32]}
    yield "t5-small, 200 sentences, a beam of 4", search, {"CTranslate2": {"part": "ctranslate2"}}


def speed(options):
    rows = [["SmolLM2-135M unless named", "", "seconds", "peak MB", "fnets' speed-up (range)", "in the first call"]]
    for title, job, peers in speed_races(options.rounds):
        if options.only not in title:
            continue
        reports = race(job, peers.values(), options.rounds)
        times = np.array([[report["seconds"] for report in own] for own in reports])
        for name, own, seconds in zip(["fnets", *peers], reports, times, strict=True):
            memory = "" if "part" in peers.get(name, {}) else f"{own[-1]['megabytes']:,.0f}"
            ratios = seconds / times[0]
            speed_up = f"**{np.median(ratios[1:]):.2f}** ({ratios[1:].min():.2f} to {ratios[1:].max():.2f})"
            cells = [title, name, f"{np.median(seconds[1:]):.1f}", memory, "", f"{seconds[0]:.1f} s"]
            if name in peers:
                cells = ["", *cells[1:4], speed_up, f"{ratios[0]:.2f}"]
            rows.append(cells)
            print(cells, seconds.round(1), file=sys.stderr, flush=True)
            if name in peers and job["part"] == "writing" and own[-1]["result"]:
                equal = sum(map(str.__eq__, reports[0][-1]["result"], own[-1]["result"]))
                print(f"{equal} of {len(job['prompts'])} answers equal those of fnets.", file=sys.stderr)
    if not options.only:
        publish("language", rows)


def agreement(_):
    review = rows_of("imdb/train", 1)[0][0][:900]
    prompts = [
        "translate English to German: The house is wonderful.",
        "Zoë's café costs 12.50 €:\n\n1. 你好",
        "A",
        review,
    ]
    rows = [["model", "logits, as a share of their range", "equal greedy answers", "equal answers of a beam of 4"]]
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            job = {"part": "agreement", "model": name, "prompts": prompts, "max_tokens": 24, "logits": f"{folder}/"}
            answers = [own[0]["result"] for own in race(job, [{}])]
            ours, theirs = (np.load(f"{folder}/{side}.npy") for side in ("fnets", "peers"))
        equal = (f"{sum(map(str.__eq__, *own))} of {len(prompts)}" for own in zip(*answers, strict=True))
        rows.append([f"`{name}`", f"{np.abs(ours - theirs).max() / np.ptp(theirs):.1e}", *equal])
        print(rows[-1], file=sys.stderr, flush=True)
    publish("language agreement", rows)


def accuracy(_):
    passages = [text.rpartition(" ") for (text,) in rows_of("lambada/test")]
    job = {"part": "last_words", "model": MODELS[1], "prompts": [start for start, _, _ in passages]}
    found = [own[0]["result"] for own in race(job | {"continuations": [f" {word}" for _, _, word in passages]})]
    rows = [["accuracy, %", "fnets", "Transformers", "published"]]
    rows.append(["GPT-2 on LAMBADA", *(f"{100 * np.mean(own):.2f}" for own in found), "32.56"])
    print(rows[-1], file=sys.stderr, flush=True)
    questions = rows_of("piqa/valid")
    sums = [np.array(own[0]["result"]) for own in race(piqa_job(questions) | {"sizes": [16]})]
    labels = np.array([int(row[3]) for row in questions])
    characters = np.array([[len(row[1]), len(row[2])] for row in questions])
    for title, divisor, published in (("by the sum", 1, ""), ("by the sum for each character", characters, "68.4")):
        shares = (np.mean((own / divisor).argmax(1) == labels) for own in sums)
        rows.append([f"SmolLM2-135M on PIQA, {title}", *(f"{100 * share:.2f}" for share in shares), published])
    publish("language accuracy", rows)


def e2e(_):
    """Without dropout, and with Adam on every row of the tables, so that the two sides differ by rounding alone."""
    references = collections.defaultdict(list)
    for attributes, text in rows_of("e2e/test"):
        references[f"{attributes}\n"].append(text)
    pairs = [(f"{attributes}\n", text) for attributes, text in rows_of("e2e/valid")]
    job = training_job("tuning", MODELS[0], pairs, batch_size=16, epochs=1, learning_rate=1e-4, sparse=False)
    job |= {"has_dropout": False, "prompts": list(references), "max_tokens": 60, "beam": 1}
    reports = [own[0] for own in race(job, [{}])]
    scores = [BLEU().update(report["result"], list(references.values())).read() for report in reports]
    equal = sum(map(str.__eq__, *(report["result"] for report in reports)))
    titles = ["distilgpt2 tuned on E2E", "fnets", "Transformers", "equal answers"]
    publish("e2e", [titles, ["BLEU", *(f"{x:.1f}" for x in scores), f"{equal} of {len(references)}"]])


def main():
    parts = {part.__name__: part for part in (speed, agreement, accuracy, e2e)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="of speed, run the rows that have this text, and record nothing")
    options = parser.parse_args()
    for name in set(options.parts) - set(parts):
        parser.error(f"there is no part {name!r}")
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
