import io
import itertools
import json
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import fnets
from fnets import Ragged, layers, ops
from fnets._commands.predicting import write_predictions
from fnets.data import RowLayout
from fnets.models import Tagger
from fnets.tasks import Tag
from tests.support import assert_close, random_params

# One synthetic sentence, "Ann Lee Bob saw Rome", in each scheme.
SCHEMES = {
    "IOB2": "B-PER I-PER B-PER O B-LOC",
    "IOB1": "I-PER I-PER B-PER O I-LOC",
    "IOE2": "I-PER E-PER E-PER O E-LOC",
    "IOE1": "I-PER E-PER I-PER O I-LOC",
    "IOBES": "B-PER E-PER S-PER O S-LOC",
}


def tagged(*sentences):
    return fnets.read([{"words": ["w"] * len(tags.split()), "tags": tags.split()} for tags in sentences])


def scores_of(task, *sentences):
    return Ragged.from_sequences([[task.labels.index(tag) for tag in tags.split()] for tags in sentences])


def synthetic(count, seed):
    """Names are made up afresh, so only their capitals and their context tell what they are."""
    rng = np.random.default_rng(seed)

    def name():
        return rng.choice(list("ABKM")) + "".join(rng.choice(list("aeilno"), 4))

    def sentence():
        person, filler = [name() for _ in range(rng.integers(1, 3))], name().lower()
        tags = ["B-PER", "I-PER"][: len(person)]
        ending = [(["in", name()], ["O", "B-LOC"]), (["in", filler], ["O", "O"])][rng.integers(2)]
        return {"words": [*person, "lives", *ending[0]], "tags": [*tags, "O", *ending[1]]}

    return fnets.read([sentence() for _ in range(count)])


@pytest.fixture(scope="module")
def model():
    module = Tagger(embedding=8, filters=8, hidden=12, dropout=0.1)
    settings = {"epochs": 4, "batch_size": 16, "learning_rate": 0.03, "valid_fraction": 0}
    return fnets.fit(module, synthetic(320, 0), devices=1, progress=False, **settings)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_scheme_is_learned_and_gives_the_same_spans(scheme):
    task = Tag.learn(tagged(SCHEMES[scheme]))
    assert task.scheme == scheme
    spans = task.spans("Ann  Lee Bob saw Rome", SCHEMES[scheme].split())
    assert spans == [("PER", 0, 8, "Ann  Lee"), ("PER", 9, 12, "Bob"), ("LOC", 17, 21, "Rome")]


@pytest.mark.parametrize(
    ("tags", "scheme", "spans"),
    [
        ("B-X I-X L-X U-X O", "IOBES", ["a b c", "d"]),
        ("B M E S S", "IOBES", ["a b c", "d", "e"]),
        ("B_X I_X O B_X O", "IOB2", ["a b", "d"]),
        ("PER PER O O O", "IO", ["a b"]),
        ("NN NN I -LRB- O", "words", list("abcde")),
    ],
)
def test_other_spellings_of_tags(tags, scheme, spans):
    task = Tag.learn(tagged(tags))
    assert task.scheme == scheme
    assert [span.text for span in task.spans(list("abcde"), tags.split())] == spans


@pytest.mark.parametrize(
    ("names", "scheme"),
    [("O B-X I-X", "prefixed"), ("O I-X E-X", "prefixed"), ("O B-X I-X E-X S-X", "IOBES"), ("O PER LOC", "IO"),
     ("NN VB", "words")],
)  # fmt: skip
def test_names_alone_rule_out_only_what_is_surely_invalid(names, scheme):
    assert Tag(names.split()).scheme == scheme


def test_the_metric_reads_tags_as_the_task_does():
    tags = ["B_PER", "M_PER", "E_PER", "O", "B-LOC", "I-LOC"]
    assert fnets.metrics.ChunkF1.from_tags(tags).update([tags], [tags]).by_type() == {
        "LOC": (1, 1, 1),
        "PER": (1, 1, 1),
    }


def test_a_few_breaches_do_not_change_the_scheme():
    with pytest.warns(UserWarning, match="IOB2, except in 1 sentence, first at row 3"):
        assert Tag.learn(tagged(*[SCHEMES["IOB2"]] * 3, "O I-PER")).scheme == "IOB2"


def is_valid(tags, scheme):
    """Valid tags are those that writing their own spans in the scheme gives back."""
    spans = []
    for at, tag in enumerate(tags):
        if tag != "O":
            joins = at and tags[at - 1][2:] == tag[2:] and tags[at - 1][0] in "BI" and tag[0] in "IE"
            spans[-1].append(at) if joins else spans.append([at])
    roles = ["O"] * len(tags)
    for span in spans:
        before, after = (
            0 <= at < len(tags) and tags[at][2:] == tags[span[0]][2:] for at in (span[0] - 1, span[-1] + 1)
        )
        roles[span[0] : span[-1] + 1] = "I" * len(span)
        if scheme in ("IOB2", "IOBES") or (scheme == "IOB1" and before):
            roles[span[0]] = "B"
        if scheme in ("IOE2", "IOBES") or (scheme == "IOE1" and after):
            roles[span[-1]] = "S" if roles[span[-1]] == "B" else "E"
    return roles == [tag[0] for tag in tags]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_decoding_gives_the_best_of_the_valid_sequences(scheme):
    labels = ["O", *(f"{role}-{kind}" for role in {"IOB": "BI", "IOE": "IE"}.get(scheme[:-1], "BIES") for kind in "XY")]
    task, rng = Tag(labels, scheme), np.random.default_rng(0)
    emissions = [100 * rng.normal(size=(length, len(labels))).astype(np.float32) for length in [0, 1, 2, 3] * 8]
    found = task.decode(task.finish(Ragged.from_sequences(emissions), 1.0))
    for scores, tags in zip(emissions, found, strict=True):
        valid = (path for path in itertools.product(labels, repeat=len(scores)) if is_valid(path, scheme))
        assert tuple(tags) == max(valid, key=lambda path: sum(scores[n, labels.index(t)] for n, t in enumerate(path)))


def test_spans_are_counted_as_the_conll_script_counts_them():
    task = Tag(["O", "B-LOC", "B-PER", "I-PER"])
    data = tagged("B-PER I-PER O B-LOC", "I-PER O I-LST", "B-PER")
    with pytest.warns(UserWarning, match="never had 'I-LST', the tag of 1 word here.*row 1"):
        task.conform(data)
    report = task.report(scores_of(task, "B-PER B-PER O B-LOC", "B-PER O O", "B-LOC"), data)
    assert (report.examples, report.accuracy, report.precision, report.recall) == (3, 4 / 8, 2 / 5, 2 / 5)
    assert report.by_label == {"LOC": (1 / 2, 1, 2 / 3, 1), "LST": (0, 0, 0, 1), "PER": (1 / 3, 1 / 3, 1 / 3, 3)}
    assert json.loads(json.dumps(report.to_dict()))["f1"] == 2 / 5
    with pytest.raises(ValueError, match="'I-LST' at row 1"):
        task.conform(data, training=True)


@pytest.mark.slow
def test_it_tags_names_that_it_never_saw(model):
    test = synthetic(100, 1)
    assert fnets.evaluate(model, test).f1 > 0.95
    assert model.predict(["Kalen Molin lives in Bonia", "", ["Anole", "lives", "in", "minae"], []]) == [
        ["B-PER", "I-PER", "O", "O", "B-LOC"],
        [],
        ["B-PER", "O", "O", "O"],
        [],
    ]
    assert model.spans(iter([" Kalén\tMolin lives in Bonia", "", "Anole lives", "lives in minae"])) == [
        [("PER", 1, 12, "Kalén\tMolin"), ("LOC", 22, 27, "Bonia")],
        [],
        [("PER", 0, 5, "Anole")],
        [],
    ]
    assert model.predict([]) == model.spans([]) == []


@pytest.mark.slow
def test_the_command_line_s_forms(model):
    def written(form):
        out = io.StringIO()
        rows = [(text, None) for text in ("Anole lives in Bonia", "", ["lives"], "")]
        write_predictions(model, rows, RowLayout(), out, form, prompt=False)
        return out.getvalue().splitlines()

    assert written("plain") == ["Anole/B-PER\tlives/O\tin/O\tBonia/B-LOC", "", "lives/O", ""]
    first = json.loads(written("json")[0])
    assert first["tags"] == ["B-PER", "O", "O", "B-LOC"]
    assert first["spans"][1] == {"type": "LOC", "start": 15, "end": 20, "text": "Bonia"}
    assert written("csv")[::3] == ["text,tags,spans", "lives,O,[]"]


@pytest.mark.slow
def test_the_artifact_gives_the_same_tags_in_a_fresh_process(model, tmp_path):
    texts = [*synthetic(20, 2).texts, [], ["", "ünknown", "😀"], ["Kalen"] * 70]
    fnets.save(model, tmp_path / "tagger.fnets", platforms=["cpu"])
    script = (
        "import fnets, jax, json, sys; jax.config.update('jax_disable_most_optimizations', True);"
        "model = fnets.load(sys.argv[1]); texts = json.load(sys.stdin);"
        "print(json.dumps([model.predict(texts[::-1])[::-1], model.task_spec.scheme]))"
    )
    command = [sys.executable, "-c", script, tmp_path / "tagger.fnets"]
    output = subprocess.run(command, input=json.dumps(texts), capture_output=True, text=True, check=True).stdout
    assert json.loads(output) == [model.predict(texts), "IOB2"]


def test_a_sentence_s_scores_do_not_depend_on_its_batch_mates():
    module = Tagger(vocab_size=9, classes=3, embedding=4, filters=3, hidden=2)
    sentence = [[1, 5, 6], [2], [], [3, 7, 8, 5, 6, 7]]
    first, last = (Ragged.from_sequences(b) for b in ([sentence, [], [[4, 8]]], [[[8]], [[2]], sentence]))
    params, apply = random_params(module, first), jax.jit(module.apply)
    assert_close(apply({"params": params}, first)[0][0], apply({"params": params}, last)[0][2])


class Own(nn.Module):
    vocab_size: int | None = None
    classes: int | None = None
    pool: bool = True

    @nn.compact
    def __call__(self, ids):
        x = layers.Embedding(self.vocab_size, self.classes)(ids)
        return ops.sequence_pool(x, "sum") if self.pool else x


@pytest.mark.slow
def test_a_module_of_bare_logits_trains_alike_on_one_device_and_three():
    data = [{"words": ["the", "dog", "runs"][:n], "tags": ["DT", "NN", "VB"][:n]} for n in (1, 3, 2, 3, 1, 2, 3)]
    settings = {"epochs": 8, "learning_rate": 0.3, "valid_fraction": 0, "class_weights": "balanced", "progress": False}
    one, three = (fnets.fit(Own(), data, devices=n, **settings) for n in (1, 3))
    assert_close(three.params, one.params, 1e-4)
    assert three.predict(["dog runs the"]) == [["NN", "VB", "DT"]]


def test_patience_ends_a_plateau():
    data = [{"words": ["the", "dog"], "tags": ["DT", "NN"]}] * 4
    options = {"valid_fraction": 0.25, "epochs": 9, "patience": 2, "devices": 1, "progress": False}
    model = fnets.fit(Own(), data, optimizer=optax.sgd(0.0), **options)
    assert len(model.history) == model.best_epoch == 3


@pytest.mark.slow
def test_mistakes_are_named(model):
    with pytest.raises(ValueError, match="a tag for each word, but these examples have labels for whole texts"):
        fnets.fit(Tagger(), [("good", "pos"), ("bad", "neg")])
    with pytest.raises(ValueError, match="Ragged of one level with 2 logits.*returned 2 level"):
        fnets.fit(Own(pool=False), tagged("A C"), min_count=1)
    with pytest.raises(TypeError, match="Call predict or spans"):
        model.probabilities(["Anole"])
    with pytest.raises(TypeError, match=r"pass \[text\]"):
        model.spans("Anole")
    with pytest.raises(ValueError, match="class_weights cannot apply to a CRF"):
        model.task_spec.weighted("balanced", synthetic(9, 0)).loss((None, None), None)


def test_one_level_of_ids_is_taken_for_words():
    module, ids = Tagger(vocab_size=9, classes=3), Ragged.from_sequences([[1, 2], []])
    (logits, w), variables = jax.eval_shape(module.init_with_output, jax.random.key(0), ids)
    assert (logits.row_shape, w.shape) == ((3,), (5, 3))
    assert "conv" not in variables["params"]
