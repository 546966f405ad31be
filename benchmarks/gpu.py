"""fnets beside PyTorch on a GPU, on synthetic texts and random weights, with no network and no data: make gpu

It times a step of each small net; an encoder of MiniLM's shapes in float32, in mixed precision, with fused attention
and as an artifact; and a decoder's step and search. Each row is printed as it ends. With a GPU the table goes into
docs/results.md. Without one it runs small, on the CPU, and only prints.
"""

import itertools
import math
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import translation
from corpus import Corpus
from pages import publish, table_of
from race import race
from speed import NETS, spread

import fnets

WORDS = 20_000
MINILM = {"width": 384, "heads": 12, "depth": 6, "longest": 256}
ROUNDS = 3
LOSS_TOLERANCE = 0.05  # Between float32 and bfloat16, as a share of the first epoch's loss.


def check_that_jax_has_the_gpu():
    """Where JAX cannot use a GPU it only warns, and runs on the CPU."""
    if not shutil.which("nvidia-smi") or jax.default_backend() == "gpu":
        return
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    if listed.startswith("GPU"):
        raise SystemExit(
            f"nvidia-smi lists {listed.splitlines()[0]}, but JAX {jax.__version__} runs on {jax.default_backend()!r}. "
            "Install JAX's plugin: 'jax[cuda13]', or 'jax[cuda12]' for a driver older than 580. Check that neither "
            "JAX_PLATFORMS nor CUDA_VISIBLE_DEVICES hides the GPU."
        )


def synthetic(count, usual_length=180, longest=2500):
    """By default, texts as long as IMDB's."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(math.log(usual_length), 0.7, count).astype(int).clip(3, longest)
    return Corpus([(WORDS ** rng.random(n)).astype(np.int32) - 1 for n in lengths], rng.integers(2, size=count), WORDS)


def row(title, ours, theirs):
    return [title, f"{spread(ours)} ms", f"{spread(theirs)} ms", f"**{theirs['ms'] / ours['ms']:.2f}**"]


def small_nets(batch_size, steps):
    corpus = synthetic(batch_size * steps)
    for net in NETS:
        entries = {"fnets": ("fnets", corpus, batch_size, {"devices": 1}), "torch": ("torch", corpus, batch_size, {})}
        yield row(f"{net}, a step on {batch_size} reviews", *race(net, entries, ROUNDS).values())


def encoder_steps(batch_size, steps):
    """The losses in mixed precision, with either kernel of attention, must be those of float32."""
    corpus = synthetic(batch_size * steps, longest=MINILM["longest"])
    mixed = MINILM | {"mixed_precision": True}
    forms = {"float32": MINILM, "mixed precision": mixed, "mixed precision, fused attention": mixed | {"fused": True}}
    entries = {name: ("fnets", corpus, batch_size, form | {"devices": 1}) for name, form in forms.items()}
    entries["torch"] = ("torch_encoder", corpus, batch_size, MINILM)
    entries["torch, mixed"] = ("torch_encoder", corpus, batch_size, mixed)
    found = race("encoder", entries, ROUNDS)
    expected = found["float32"]["first_loss"]
    for name in forms:
        if not math.isclose(found[name]["first_loss"], expected, rel_tol=LOSS_TOLERANCE):
            raise SystemExit(f"The encoder's loss is {found[name]['first_loss']} in {name}, but {expected} in float32.")
        peer = found["torch" if name == "float32" else "torch, mixed"]
        yield row(f"an encoder's step on {batch_size} reviews, {name}", found[name], peer)


def encoder_artifact(batch_size, steps):
    """Saving compares the stored program on this device with the model on a CPU."""
    cases = {
        "one question": (synthetic(4 * steps, usual_length=10, longest=30), 1, {"in_requests": True}),
        f"{batch_size} reviews": (synthetic(batch_size * steps, longest=MINILM["longest"]), batch_size, {}),
    }
    for title, (corpus, size, options) in cases.items():
        entries = {tool: (tool, corpus, size, MINILM | options) for tool in ("fnets", "torch_encoder")}
        yield row(f"the encoder's artifact, {title}", *race("encoder", entries, ROUNDS, "score").values())


def decoder(batch_size, steps):
    """A `Seq2Seq` of Multi30k's shapes, after one epoch of reversing synthetic sentences."""
    corpus = synthetic(2 * translation.BATCHES_IN_A_ROUND * batch_size, usual_length=11, longest=40)
    sentences = [[f"w{id}" for id in ids] for ids in corpus.sequences]
    data = fnets.read([(" ".join(words), " ".join(words[::-1])) for words in sentences], task="generate")
    net = fnets.models.Seq2Seq(architecture="transformer", width=256, max_length=32)
    trained = fnets.fit(net, data, epochs=1, batch_size=batch_size, valid_fraction=0, devices=1, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        fnets.save(trained, Path(folder, "decoder.fnets"))
        model = fnets.load(Path(folder, "decoder.fnets"), devices=1)
        peer = translation.start_peer(model, folder)
        rows = translation.training(model, data, peer, ROUNDS)
        rows += translation.searching(model, data[: batch_size * steps // 4], peer, ROUNDS, peers=["PyTorch"])
    for work, _, ours, theirs, ratio, _ in rows:
        yield [f"a decoder: {work}", ours, theirs, ratio]


def main():
    warnings.simplefilter("ignore")
    device = fnets.parallel.get_places()[0]
    check_that_jax_has_the_gpu()
    if device.platform == "gpu":
        parts = [small_nets(128, 16), encoder_steps(32, 16), encoder_artifact(128, 16), decoder(64, 16)]
    else:
        parts = [small_nets(8, 2), encoder_steps(2, 2), encoder_artifact(8, 2), decoder(4, 4)]
    rows = [[f"on {device.device_kind}", "fnets", "PyTorch", "ratio"]]
    for cells in itertools.chain(*parts):
        print(" | ".join(cells), flush=True)
        rows.append(cells)
    if device.platform == "gpu":
        publish("gpu", rows)
    else:
        print(table_of(rows))


if __name__ == "__main__":
    main()
