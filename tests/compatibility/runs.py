"""A tiny training run on synthetic data for each built-in net, each task and each kind of input.

Kept checkpoints resume only with the same data and settings, so a run that a release has recorded must never change.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax
from safetensors.numpy import save_file

import fnets
from fnets import models, ops, tasks

CUES = {"neg": ["dull", "flat", "poor"], "pos": ["fine", "superb", "warm"], "so-so": ["fair", "mild", "plain"]}
FILLERS = ["the", "film", "was", "a", "plot", "and"]
WORDS = [*FILLERS, *(word for cues in CUES.values() for word in cues)]
QUESTIONS = ["the film was superb", "", "dull and flat and poor plot", "a zebra was fair", "warm"]
ID_QUESTIONS = [[0, 1, 2, 10], [], [6, 5, 7], [14]]
COLUMNS = {"review": "text", "code": "characters", "age": "number", "shop": "category", "clicks": "ids"}
ROW_QUESTIONS = [("warm n7", "po1#", 25, "only21", [1, 2]), ("", "", None, "new", []), ("flat", "ne3", 31, "a", [4])]


def labelled(count=60):
    def example(number):
        label = list(CUES)[number % 3]
        fillers = [FILLERS[(number * step) % 5 + step % 2] for step in range(1, 2 + number % 5)]
        return " ".join([*fillers, CUES[label][number // 3 % 3]]), label

    return [(f"{text} n{number}", label) for number, (text, label) in enumerate(map(example, range(count)))]


def with_several_labels():
    return [(text, [label, "film"] if "film" in text else [label]) for text, label in labelled()]


def tagged():
    tags = {word: f"B-{label}" for label, cues in CUES.items() for word in cues}
    return [{"words": text.split(), "tags": [tags.get(word, "O") for word in text.split()]} for text, _ in labelled()]


def as_ids():
    return [([WORDS.index(word) for word in text.split()[:-1]], label) for text, label in labelled()]


def as_table():
    """Columns of five kinds. A few words, characters and categories occur in one row only."""
    rows = [
        {
            "review": text,
            "code": f"{label[:2]}{number % 7}{'#%&'[number] if number < 3 else ''}",
            "age": None if number % 11 == 0 else 20 + number % 13,
            "shop": f"only{number}" if number % 20 == 1 else "abc"[number % 3],
            "clicks": [number % 5, number % 4],
            "rating": 1000 + number % 3 + number % 13 / 10,
        }
        for number, (text, label) in enumerate(labelled())
    ]
    return fnets.read(rows, inputs=COLUMNS, label="rating", task="regress")


def frames(digits):
    """Three frames for each digit, of a width of 2."""
    return np.float32([[digit + 5, step - digit] for digit in digits for step in range(3)]).reshape(-1, 2)


def _digits(number):
    return [(number // 3**place) % 3 for place in range(1 + number % 4)]


def as_series():
    return [(frames(_digits(number)), str(number % 3)) for number in range(60)]


def as_speech():
    return [(frames(_digits(number)), " ".join("ABC"[digit] for digit in _digits(number))) for number in range(60)]


def as_spellings():
    words = ["".join("abc"[digit] for digit in _digits(number)) for number in range(59)] + ["axe"]
    return [(word, " ".join(word[::-1].upper())) for word in words]


def as_pairs():
    return [(text, f"{label} and q{number}") for number, (text, label) in enumerate(labelled())]


def as_scored_pairs():
    rows = [{"a": a, "b": b, "score": number % 3} for number, (a, b) in enumerate(as_pairs())]
    return fnets.read(rows, inputs=["a", "b"], label="score", task="regress")


def with_a_new_label():
    return [(f"a plot so odd w{number}", "odd") for number in range(15)] + labelled(45)


def write_bert(folder):
    """A BERT of one layer, as Transformers saves one."""
    vocabulary, width, hidden = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS], 8, 12
    matrices = {f"attention.self.{name}": (width, width) for name in ("query", "key", "value")}
    matrices |= {"attention.output.dense": (width, width), "attention.output.LayerNorm": (width,)}
    matrices |= {"intermediate.dense": (hidden, width), "output.dense": (width, hidden), "output.LayerNorm": (width,)}
    layers = {f"encoder.layer.0.{name}": shape for name, shape in matrices.items()} | {"embeddings.LayerNorm": (width,)}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    tables = {"word": len(vocabulary), "position": 16, "token_type": 2}
    shapes |= {f"embeddings.{name}_embeddings.weight": (rows, width) for name, rows in tables.items()}
    generator = np.random.RandomState(0)  # NumPy promises that this one's numbers never change.
    weights = {name: generator.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    config = {"model_type": "bert", "vocab_size": len(vocabulary), "max_position_embeddings": 16, "hidden_size": width}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": hidden}
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
    return folder


def _encoder(folder, **fields):
    return models.Encoder.from_pretrained(write_bert(folder / "bert"), dropout=0.0, **fields)


def _from_release_1(name):
    return fnets.load(Path(__file__).with_name("0.1.0") / f"{name}.fnets")


class Run(NamedTuple):
    module: Callable  # Of a folder for its files.
    data: Callable
    questions: list = QUESTIONS
    options: Callable = dict


# Dropout's masks follow a batch's layout, which may change between releases, so no run drops out.
_SMALL = {"embedding": 4, "dense": 4, "dropout": 0.0}
_SERIES = [frames([2, 0]), frames([]), frames([1, 1, 2])]
RUNS = {
    "ngram": Run(lambda _: models.Ngram(), labelled),
    "ngram-multilabel": Run(lambda _: models.Ngram(), with_several_labels),
    "ngram-grown": Run(
        lambda _: models.Ngram(), with_a_new_label, options=lambda: {"start_from": _from_release_1("ngram")}
    ),
    "bow": Run(lambda _: models.BOW(**_SMALL, hidden=4), labelled),
    "bow-ids": Run(lambda _: models.BOW(**_SMALL, hidden=4), as_ids, ID_QUESTIONS),
    "bow-threshold": Run(lambda _: models.BOW(**_SMALL, hidden=4), labelled, options=lambda: {"threshold": 0.4}),
    "bow-match": Run(lambda _: models.BOW(**_SMALL, hidden=4), as_pairs, options=lambda: {"task": tasks.Match(4)}),
    "cnn": Run(lambda _: models.CNN(**_SMALL, hidden=4), labelled),
    "lstm": Run(lambda _: models.LSTM(**_SMALL, hidden=4), labelled),
    "gru": Run(lambda _: models.GRU(**_SMALL, hidden=4), labelled),
    "attention": Run(lambda _: models.Attention(**_SMALL, heads=2, head_size=2), labelled),
    "tagger": Run(lambda _: models.Tagger(embedding=4, filters=2, hidden=4, dropout=0.0, word_dropout=0.0), tagged),
    "encoder": Run(_encoder, labelled),
    "encoder-head": Run(lambda folder: _encoder(folder, head_only=True), labelled),
    "encoder-pairs": Run(_encoder, as_scored_pairs, [("the film was superb", "warm"), ("", ""), ("dull", "")]),
    "tabular": Run(lambda _: models.Tabular(embedding=4, hidden=4, dropout=0.0), as_table, ROW_QUESTIONS),
    "tcn": Run(lambda _: models.TCN(filters=4, depth=1, dropout=0.0), as_series, _SERIES),
    "tcn-transcribe": Run(
        lambda _: models.TCN(filters=4, depth=1, dropout=0.0), as_speech, _SERIES, lambda: {"task": "transcribe"}
    ),
    "seq2seq": Run(
        lambda _: models.Seq2Seq(width=8, depth=1, heads=2, dropout=0.0, beam=2, max_length=8),
        as_spellings,
        ["abc", "", "axe"],
        lambda: {"task": "generate", "inputs": "characters"},
    ),
}


def train(name, folder, **options):
    """Three epochs, with checkpoints in `folder / "run"`. The validation split is the model's default."""
    run = RUNS[name]
    rate = {} if name.startswith("ngram") else {"learning_rate": 0.02}
    settings = {"epochs": 3, "batch_size": 16, "devices": 1, "progress": False, "checkpoints": folder / "run"}
    return fnets.fit(run.module(folder), run.data(), **settings, **rate, **run.options(), **options)


def answers(model, name):
    """Lists of words or labels, or of numbers."""
    questions = RUNS[name].questions if name in RUNS else QUESTIONS
    if model.task in ("embed", "match"):
        return model.embed(questions).tolist()
    if model.task in ("classify", "multilabel"):
        return model.probabilities(questions).tolist()
    return model.predict(questions)


def train_a_loss(folder, **options):
    """Three epochs of `Trainer`. Every batch uses every row of the table."""

    def loss(params, batch):
        return (ops.sequence_pool(ops.embedding(batch["ids"], params["table"]), "sum") @ params["w"] - batch["y"]) ** 2

    ids = fnets.Ragged.from_sequences([[0, 1, 2, number % 3] for number in range(16)])
    data = {"ids": ids, "y": np.float32(np.arange(16) % 3)}
    trainer = fnets.Trainer(loss, optax.adam(0.1), devices=1)
    state = trainer.init({"table": np.float32([[1, 0], [0, 1], [1, 1]]), "w": np.float32([0.5, -0.5])})
    return trainer.train(state, data, epochs=3, batch_size=4, checkpoints=folder / "run", progress=False, **options)


def function(params, ids, scale):
    vectors = ops.embedding(ids, params["table"])
    return {"vectors": vectors, "greatest": ops.sequence_pool(vectors, "max") * scale[:, None]}
