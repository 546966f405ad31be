"""Transformers on PyTorch, for benchmarks/encoders.py. Each line of input names a function and its arguments."""

import functools
import json
import sys
import time

import numpy as np
import torch
import transformers


@functools.cache
def tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(name)


@functools.cache
def encoder(name):
    return transformers.AutoModel.from_pretrained(name).eval()


@functools.cache
def learner(name):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2).train()
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0, fused=True)


def padded(name, *sides):
    """Padded only to the longest text of the batch."""
    return tokenizer(name)(*sides, padding=True, truncation=True, max_length=512, return_tensors="pt")


@torch.inference_mode()
def outputs(name, sides, has_head, path):
    batch = padded(name, *sides)
    auto = transformers.AutoModelForSequenceClassification if has_head else transformers.AutoModel
    model = auto.from_pretrained(name, dtype=torch.float32).eval()
    states = model.base_model(**batch).last_hidden_state
    found = {"states": states[batch["attention_mask"].bool()], "scores": mean(states, batch)}
    if has_head:
        logits = model(**batch).logits
        found["scores"] = logits.softmax(-1) if logits.shape[1] > 1 else logits[:, 0]
    np.savez(path, **{key: value.numpy() for key, value in found.items()})


def mean(states, batch):
    return torch.nn.functional.normalize((states * batch["attention_mask"][..., None]).sum(1))


@torch.inference_mode()
def embed(name, texts, batch_size):
    """Sorted by the number of tokens, which pads less than Sentence Transformers' sort by characters does."""
    rows = tokenizer(name)(texts, truncation=True, max_length=512)["input_ids"]
    rows.sort(key=len, reverse=True)
    for start in range(0, len(rows), batch_size):
        batch = tokenizer(name).pad({"input_ids": rows[start : start + batch_size]}, return_tensors="pt")
        mean(encoder(name)(**batch).last_hidden_state, batch)


def train(name, batches):
    model, optimizer = learner(name)
    for texts, labels in batches:
        model(**padded(name, texts), labels=torch.tensor(labels)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
for line in sys.stdin:
    function, arguments, clock = json.loads(line)
    start = getattr(time, clock)()
    globals()[function](*arguments)
    print("@", getattr(time, clock)() - start, flush=True)
