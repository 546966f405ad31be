"""fnets beside PyTorch, Fluid and padded Flax. Writes the tables and the chart of docs/results.md.

python benchmarks/speed.py [PART ...] [--data FOLDER] [--compare CHECKOUT]
"""

import argparse
import dataclasses
import time
from pathlib import Path

import numpy as np
from corpus import DATA, prepared, series, tokenized
from pages import DOCS, print_table, publish
from race import python37, race

NETS = ("bow", "cnn", "lstm", "gru", "attention")
STEPS = {"bow": 48, "cnn": 8, "lstm": 3, "gru": 3, "attention": 2}  # In a round.
PEERS = {"PyTorch": "torch", "Fluid": "fluid", "padded Flax": "flax"}


def spread(result):
    digits = 0 if result["ms"] >= 100 else 1 if result["ms"] >= 2 else 2
    return "{ms:.{d}f} ({low:.{d}f}–{high:.{d}f})".format(**result, d=digits)


def matrix_rate():
    """Floating-point operations a second in a large matrix product."""
    import jax

    square, product, times = jax.numpy.ones((2048, 2048)), jax.jit(lambda a: a @ a), []
    for _ in range(6):
        start = time.perf_counter()
        product(square).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)


def operations(net, corpus):
    """In the matrix products of a step on 128 texts, forward and backward, were each token computed on its own."""
    lengths = np.array([len(ids) for ids in corpus.sequences], float)
    weights = {"bow": 0, "cnn": 3, "lstm": 8, "gru": 6, "attention": 12}[net] * 128 * 128
    pairs = 2 * 512 * (lengths**2).mean() if net == "attention" else 0
    head = {"bow": 128 * 128 + 128 * 96, "attention": 512 * 96}.get(net, 128 * 96)
    return 6 * 128 * (weights * lengths.mean() + pairs + head)


def draw(rows):
    from matplotlib.figure import Figure

    colours = {"fnets": "#1769aa", "PyTorch": "#e07b39", "Fluid": "#8a8f98", "padded Flax": "#c3c7cd"}
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, (title, results) in zip(figure.subplots(2, 3).flat, rows.items(), strict=False):
        names = [name for name in colours if name in results]
        times = [results[name]["ms"] for name in names]
        bars = axes.barh(names, times, color=[colours[name] for name in names])
        axes.bar_label(bars, [f"{ms:,.{int(ms < 100)}f}" for ms in times], padding=3, fontsize=9)
        axes.set(xlim=(0, 1.25 * max(times)), ylim=(3.5, -0.5), xticks=[])
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
    figure.suptitle("Milliseconds for a training step on 128 IMDB reviews (shorter is faster)", fontsize=11)
    figure.savefig(DOCS / "speed.png", dpi=110)


def contenders(net, corpus):
    """Only PyTorch can run attention without padding it, and Fluid needs Python 3.7."""
    tools = {name: tool for name, tool in PEERS.items() if tool != "fluid" or python37()}
    tools = {"fnets": "fnets"} | ({"PyTorch": "torch"} if net == "attention" else tools)
    return {name: (tool, corpus, 128, {}) for name, tool in tools.items()}


def steps(options):
    rate, rows, folder = matrix_rate(), {}, options.data / "imdb"
    names = ("fnets", *PEERS)
    times = [["net", *names, "ratio"]]
    own = [["net", "fnets", "PyTorch", "ratio", "ratio to the fastest peer above", "written from layers"]]
    memory = [["net", *(f"{name}, MB" for name in names), "seconds that fnets compiles"]]
    efficiency = [["net", "compilations", "share of the machine's rate for matrix products"]]
    cases = [(net, cut) for net in options.nets for cut in ((150, 0) if net == "bow" else (150,))]
    for net, more_than in cases:
        corpus = prepared(folder, more_than)[0].sample(128 * STEPS[net] // (1 if more_than else 2))
        entries = contenders(net, corpus)
        if more_than:
            same = tokenized(folder).sample(len(corpus.labels))
            entries |= {"own ids": ("fnets", same, 128, {}), "PyTorch, own ids": ("torch", same, 128, {})}
            entries["own net"] = ("fnets", same, 128, {"own_net": True})
        title = net if more_than else f"bow, {corpus.vocab_size:,} words"
        results = rows[title] = race(net, entries, options.rounds)
        ms, cells = ({name: show(one) for name, one in results.items()} for show in (lambda one: one["ms"], spread))
        fastest, ours = min(ms[name] for name in PEERS if name in ms), results["fnets"]
        times.append([title, *(cells.get(name, "") for name in names), f"**{fastest / ms['fnets']:.1f}**"])
        if more_than:
            ratios = f"**{ms['PyTorch, own ids'] / ms['own ids']:.1f}**", f"{fastest / ms['own ids']:.1f}"
            own.append([title, cells["own ids"], cells["PyTorch, own ids"], *ratios, cells["own net"]])
        megabytes = [f"{results[name]['megabytes']:.0f}" if name in results else "" for name in names]
        share = f"{operations(net, corpus) / (ours['ms'] / 1e3) / rate:.0%} of {rate / 1e9:.0f} GFLOP/s"
        memory.append([title, *megabytes, f"{ours['compile_seconds']:.1f}"])
        efficiency.append([title, ours["compilations"], share])
    publish("steps", times)
    publish("memory", memory)
    print_table(own)
    print_table(efficiency)  # Each token counts on its own, so work on distinct words can take the share past 100%.
    draw(rows)


def against_torch(net, corpus, batch_size, rounds, mode="train"):
    results = race(net, {tool: (tool, corpus, batch_size, {}) for tool in ("fnets", "torch")}, rounds, mode)
    ours, theirs = results["fnets"]["ms"], results["torch"]["ms"]
    return f"{ours:.1f} / {theirs:.1f} = **{theirs / ours:.1f}**"


def small(options):
    imdb, trec = prepared(options.data / "imdb", 150)[0], prepared(options.data / "trec", 0)[0]
    rows = [["net", "TREC, 128 questions", "IMDB, 32 reviews", "IMDB, 4 reviews"]]
    for net in options.nets:
        cases = ((trec, 128, 6), (imdb, 32, 2), (imdb, 4, 8))
        samples = [(corpus.sample(size * share * min(STEPS[net], 16)), size) for corpus, size, share in cases]
        rows.append([net, *(against_torch(net, *sample, options.rounds) for sample in samples)])
    publish("small", rows)


def scoring(options):
    rows = [["net", "reviews", "fnets / PyTorch, ms for 128"]]
    for net in options.nets:
        corpus = prepared(options.data / "imdb", 150)[1].sample(
            {"bow": 25000, "cnn": 8192, "attention": 1024}.get(net, 2048)
        )
        rows.append([net, f"{len(corpus.labels):,}", against_torch(net, corpus, 128, options.rounds, "score")])
    publish("scoring", rows)


def tables(options):
    """The same words, spread over tables of two sizes."""
    corpus = prepared(options.data / "imdb", 0)[0].sample(128 * 48)
    rows = [
        ["devices", "200,000 rows", "2,000,000 rows", "ratio", "peak memory with those, MB", "ratio to table and state"]
    ]
    spreads = {
        n: dataclasses.replace(corpus, sequences=[ids * n for ids in corpus.sequences], vocab_size=200_000 * n)
        for n in (1, 10)
    }
    for devices in (1, 2):
        results = race(
            "bow", {n: ("fnets", one, 128, {"devices": devices}) for n, one in spreads.items()}, options.rounds
        )
        alone = race("bow", {10: ("fnets", spreads[10], 128, {"devices": devices, "in_one_go": True})}, 1)
        peak, held = alone[10]["megabytes"], devices * 2 * spreads[10].vocab_size * 128 * 4 / 2**20  # With Adagrad.
        ratios = f"{results[10]['ms'] / results[1]['ms']:.2f}", f"{peak:,.0f}", f"{peak / held:.2f}"
        rows.append([devices, *map(spread, results.values()), *ratios])
    publish("embedding tables", rows)


def growth(options):
    """Ten times the reviews in a batch; and 100,000 tokens more, as one text and as 400."""
    corpus, rows = (
        prepared(options.data / "imdb", 150)[0],
        [["net", "10 × tokens: time", "memory", "one long text, against 400 short"]],
    )
    one, ten = corpus.sample(128), corpus.sample(1280)
    extra = np.concatenate(ten.sequences[128:])[:100_000]
    for net in options.nets:
        entries = {"one": ("fnets", one, 128, {}), "ten": ("fnets", ten, 1280, {})}
        for count in () if net == "attention" else (1, 400):
            more = dataclasses.replace(
                one, sequences=one.sequences + np.split(extra, count), labels=ten.labels[: 128 + count]
            )
            entries[count] = ("fnets", more, 128 + count, {})
        found = race(net, entries, 1 if net == "attention" else options.rounds)
        tokens = sum(map(len, ten.sequences)) / sum(map(len, one.sequences))
        ratios = [
            f"{found['ten'][key] / found['one'][key] * (10 / tokens if key == 'ms' else 1):.1f}"
            for key in ("ms", "megabytes")
        ]
        rows.append([net, *ratios, f"{found[1]['ms'] / found[400]['ms']:.1f}" if 1 in found else ""])
    print_table(rows)


def frames(options):
    from fnets.models import TCN

    corpus, rows = series(options.data / "plaid", "train"), [["series in a batch", "fnets", "PyTorch", "ratio"]]
    corpus.labels = np.unique(corpus.labels, return_inverse=True)[1]
    for size in (16, 64):
        # A run of the default length, of which the first epochs are timed. A shorter one would be compiled lightly.
        settings = {"filters": 32, "depth": TCN.depth, "epochs": None}
        entries = {tool: (tool, corpus, size, settings) for tool in ("fnets", "torch_tcn")}
        ours, theirs = race("tcn", entries, options.rounds).values()
        rows.append([size, spread(ours), spread(theirs), f"**{theirs['ms'] / ours['ms']:.1f}**"])
    publish("frames", rows)


def loops(options):
    """A loop of the user's own, on the same words in tables of two sizes. Each round times all four in turn."""
    import jax
    import optax

    import fnets
    from fnets import ops

    places, rng, optimizer = fnets.parallel.get_places(2), np.random.default_rng(0), optax.adam(1e-3)
    words = rng.integers(0, 10_000, (128, 100), np.int32)

    def loss(table, words):
        return (ops.sequence_pool(ops.embedding(words, table), "mean").sum(1) - 1) ** 2

    def with_trainer(table, batch):
        trainer = fnets.Trainer(loss, optimizer, devices=places, sparse=True)
        state = trainer.init(table)
        while True:
            state, result = trainer.step(state, batch)
            yield result.loss

    def with_parallel_do(table, batch):
        gradients, table = fnets.parallel_do(loss, places), jax.numpy.asarray(table)
        state = optimizer.init(table)
        while True:
            table, state = gradients(table, batch).apply(optimizer, table, state, sparse=True, donate=True)
            yield jax.block_until_ready(table)

    rows = [["on two devices", "10,000 rows", "1,000,000 rows", "ratio"]]
    for name, loop in (("`Trainer.step`", with_trainer), ("`parallel_do` and `apply`", with_parallel_do)):
        batches = {size: fnets.Ragged.from_sequences(words * (size // 10_000)) for size in (10_000, 1_000_000)}
        running = [loop(rng.random((size, 64), np.float32), batch) for size, batch in batches.items()]
        times = np.zeros((100 * options.rounds, 2))
        for turn, side in np.ndindex(times.shape):
            start = time.perf_counter()
            next(running[side])
            times[turn, side] = 1e3 * (time.perf_counter() - start)
        few, many = np.median(times[10:], 0)
        rows.append([name, f"{few:.1f}", f"{many:.1f}", f"{many / few:.2f}"])
    print_table(rows)


def compare(options):
    """This checkout and another in turns. It prints the ratios of their times, and changes no page."""
    imdb, trec = tokenized(options.data / "imdb"), prepared(options.data / "trec", 0)[0]
    for net in options.nets:
        cases = {
            "step": (imdb.sample(128 * STEPS[net]), 128, "train", {}),
            "step of a user's net": (imdb.sample(128 * STEPS[net]), 128, "train", {"own_net": True}),
            "step on TREC": (trec.sample(768 * min(STEPS[net], 7)), 128, "train", {}),
            "step of 4 reviews": (imdb.sample(32 * min(STEPS[net], 16)), 4, "train", {}),
            "scoring": (imdb.sample(128 * 2 * STEPS[net]), 128, "score", {}),
        }
        for title, (corpus, size, mode, flags) in cases.items():
            sides = {"this": flags, "other": flags | {"checkout": str(options.compare.resolve())}}
            found = race(net, {name: ("fnets", corpus, size, own) for name, own in sides.items()}, options.rounds, mode)
            ratio = np.median(np.divide(found["this"]["times"], found["other"]["times"]))
            print(
                f"{net}, {title}: {spread(found['this'])} ms against {spread(found['other'])}: {ratio:.2f}", flush=True
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steps, small, frames, scoring, tables, loops, growth)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)} (default: all)")
    parser.add_argument("--data", type=Path, default=DATA, help="holds imdb/ and trec/, each with {train,test}.csv.gz")
    parser.add_argument("--nets", nargs="+", choices=NETS, default=NETS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compare", type=Path, metavar="CHECKOUT", help="instead, race another checkout of fnets")
    options = parser.parse_args()
    for part in [compare] if options.compare else map(parts.__getitem__, options.parts or parts):
        part(options)
