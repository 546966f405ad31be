"""fnets' side of language.py. Each part runs a round for each line on standard input, and the first round compiles."""

import json
import sys
import time
from pathlib import Path

import numpy as np
from protocol import answer, rounds

import fnets

JOB = json.loads(Path(json.loads(sys.argv[1])["file"]).read_text())


def writing():
    model = fnets.pretrained(JOB["model"]).with_generation(max_tokens=JOB["max_tokens"], beam=JOB["beam"])
    rounds(lambda: model.generate(JOB["prompts"]))


def scoring():
    model = fnets.pretrained(JOB["model"])
    rounds(lambda: model.log_likelihood(JOB["prompts"], JOB["continuations"]))


def last_words():
    """Whether greedy decoding gives each continuation's tokens."""
    model = fnets.pretrained(JOB["model"])
    targets = model.tokenizer.encode(JOB["continuations"]).to_list()
    is_right = {}
    for length in set(map(len, targets)):
        numbers = [number for number, ids in enumerate(targets) if len(ids) == length]
        found = model.with_generation(max_tokens=length).scores([JOB["prompts"][number] for number in numbers])
        is_right |= {
            number: own[0] == targets[number] for number, own in zip(numbers, found["tokens"].to_list(), strict=True)
        }
    answer(seconds=None, result=[is_right[number] for number in range(len(targets))])


def agreement():
    model = fnets.pretrained(JOB["model"])
    (ids,) = model.encode(JOB["prompts"])
    logits = model.module.apply({"params": model.params}, (ids, ids) if model.module.encoder_depth else ids)
    np.save(JOB["logits"] + "fnets.npy", logits.values[: ids.lengths.sum()])
    answer(seconds=None, result=[model.generate(JOB["prompts"], max_tokens=JOB["max_tokens"], beam=n) for n in (1, 4)])


def _fit(on_epoch=None):
    fields = {} if JOB.get("has_dropout", True) else {"dropout": 0.0}
    module = fnets.models.LanguageModel.from_pretrained(JOB["model"], **fields)
    options = {"valid_fraction": 0, "even_batches": False, "progress": False, "on_epoch": on_epoch}
    return fnets.fit(module, list(map(tuple, JOB["pairs"])), **JOB["settings"], **options)


def steps():
    began = time.perf_counter()

    def take_turn(model):
        nonlocal began
        if not answer(seconds=time.perf_counter() - began, result=model.history[-1]["loss"]):
            sys.exit()
        began = time.perf_counter()

    _fit(take_turn)


def tuning():
    began = time.perf_counter()
    model = _fit()
    answer(
        seconds=time.perf_counter() - began,
        result=model.generate(JOB["prompts"], max_tokens=JOB["max_tokens"], beam=JOB["beam"]),
    )


globals()[JOB["part"]]()
