"""Reading pairs, the task "match", and losses that see the whole batch."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats

import fnets
from fnets._cli import commands, parser
from fnets.parallel import get_places, parallel_apply, whole_batch
from fnets.tasks import Match
from tests.models.family_cases import write
from tests.support import assert_close, random_like

pytestmark = pytest.mark.usefixtures("standard_promotion")

QUIET = {"devices": 1, "progress": False}
PAIRS = [(f"what is q{n}", f"it is a{n} " + "indeed " * (n % 3)) for n in range(11)]
SCORED = [("a b", "c", 4.0), ("d", "", 0.5), ("e", "f", 2.0)]
BOW = fnets.models.BOW(embedding=8, hidden=8, dense=8, dropout=0.0)


def in_batch(params, batch):
    answers, real, own = whole_batch(jnp.tanh(batch["answer"] @ params["w"]))
    scores = jnp.where(real[None], batch["question"] @ answers.T, -jnp.inf)
    return optax.softmax_cross_entropy_with_integer_labels(scores, own)


@pytest.mark.thinned
@pytest.mark.parametrize(("devices", "examples"), [(1, 5), (4, 7), (4, 2), (3, 6)])
def test_a_loss_on_the_whole_batch_is_the_same_on_any_devices(devices, examples):
    params, batch = (
        random_like({"w": (3, 3)}),
        random_like({"question": (examples, 3), "answer": (examples, 3)}, seed=1),
    )

    def plain(params, answer):
        return -jnp.diag(jax.nn.log_softmax(batch["question"] @ jnp.tanh(answer @ params["w"]).T)).mean()

    loss, (grads, d_answer) = jax.jit(jax.value_and_grad(plain, (0, 1)))(params, batch["answer"])
    result = fnets.parallel_do(in_batch, get_places(devices), wrt="answer")(params, batch)
    assert_close((result.loss, result.grads, result["answer@GRAD"]), (loss, grads, d_answer))


def late_interaction(params, batch):
    """Each token of a query meets its best token in each document. A nested document is a bag of sentences."""
    documents, real, own = whole_batch(fnets.ops.fc(batch["document"], params["w"]))
    if documents.levels > 1:
        documents = fnets.ops.sequence_pool(documents, "sum")
    best = batch["query"].map(lambda rows: fnets.ops.sequence_pool(fnets.ops.fc(documents, rows.T), "max").T)
    scores = jnp.where(real[None], fnets.ops.sequence_pool(best, "sum"), -jnp.inf)
    return optax.softmax_cross_entropy_with_integer_labels(scores, own)


@pytest.mark.thinned
@pytest.mark.parametrize(("devices", "examples", "is_nested"), [(3, 7, True), (4, 2, False), (1, 5, False)])
def test_a_loss_on_the_whole_batch_of_a_ragged_is_the_same_on_any_devices(devices, examples, is_nested):
    params = random_like({"w": (3, 3)})
    queries = random_like([(n, 3) for n in (2, 1, 0, 3, 2, 5, 1)[:examples]], seed=1)
    documents = random_like([(n, 3) for n in (9, 0, 2, 1, 20, 4, 3)[:examples]], seed=2)
    batch = {"query": fnets.Ragged.from_sequences(queries), "document": fnets.Ragged.from_sequences(documents)}
    if is_nested:
        sentences = [[own[start : start + 2] for start in range(0, len(own), 2)] for own in documents]
        batch["document"] = fnets.Ragged.from_sequences(sentences, levels=2)
        documents = [np.reshape([rows.sum(0) for rows in own], (-1, 3)) for own in sentences]

    def plain(params):
        def score(query, document):
            return (query @ (document @ params["w"]).T).max(1).sum() if len(document) else 0.0

        return -jnp.diag(jax.nn.log_softmax(jnp.array([[score(q, d) for d in documents] for q in queries]))).mean()

    result = fnets.parallel_do(late_interaction, get_places(devices))(params, batch)
    assert_close((result.loss, result.grads), jax.jit(jax.value_and_grad(plain))(params))


def test_the_whole_batch_is_refused_where_it_cannot_be_had():
    params, batch = random_like({"w": (3, 3)}), random_like({"question": (4, 3), "answer": (4, 3)})
    with pytest.raises(ValueError, match="inside a jit or a scan"):
        fnets.backward(jax.jit(in_batch))(params, batch)
    with pytest.raises(ValueError, match="whole_batch is for a loss"):
        parallel_apply(in_batch, get_places(1))(params, batch)
    trainer = fnets.Trainer(in_batch, optax.sgd(0.1), accumulate=2)
    with pytest.raises(ValueError, match="Leave accumulate out"):
        trainer.step(trainer.init(params), batch)
    with pytest.raises(TypeError, match="Take them all from one batch"):
        whole_batch([fnets.Ragged.from_sequences([[1.0]]), batch["answer"]])


def test_negatives_leave_out_texts_that_also_match():
    """Texts 0 and 1 ask the same, 0 and 2 have the same answer, and the last negative is text 0 itself."""
    ids = np.int32([[1, 10, 20], [1, 11, 21], [2, 10, 22], [3, 12, 1]])
    vectors = random_like((4, 3, 5))
    unit = vectors / np.linalg.norm(vectors, axis=2, keepdims=True)
    left_out = [{(1, 1), (2, 1), (3, 2)}, {(0, 1), (3, 2)}, {(0, 1)}, set()]
    expected = []
    for n, skipped in enumerate(left_out):
        logits = {(m, s): 20 * unit[n, 0] @ unit[m, s] for m in range(4) for s in (1, 2) if (m, s) not in skipped}
        expected.append(scipy.special.logsumexp(list(logits.values())) - logits[n, 1])
    assert_close(jax.jit(Match().loss)(vectors, ids), np.array(expected), 1e-4)


def test_reports_rank_partners_or_correlate_cosines():
    data = fnets.read([("q", "a"), ("q", "b"), ("r", "c"), ("s", "a")], task="match")
    at = dict(zip("abcqrs", np.radians([0, 40, 90, 35, 30, 80]), strict=True))
    vectors = np.array([[[np.cos(at[x]), np.sin(at[x])] for x in pair.values()] for pair in data.texts])
    report = Match().report(vectors, data)
    assert (report.accuracy, report.mrr) == (0.5, pytest.approx((1 + 1 + 1 / 3 + 1 / 3) / 4))
    vectors, scored = random_like((3, 2, 4)), fnets.read(SCORED, task="match")
    cosines = [a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in vectors]
    assert Match().report(vectors, scored).pearson == pytest.approx(scipy.stats.pearsonr(cosines, [4, 0.5, 2])[0], 1e-5)


@pytest.mark.parametrize(
    "source",
    [
        SCORED,
        [((a, b), score) for a, b, score in SCORED],
        ([row[:2] for row in SCORED], [row[2] for row in SCORED]),
        [dict(zip(("text_a", "text_b", "Score"), row, strict=True)) for row in SCORED],
        dict(zip(("id", "x", "y", "label"), [[7, 8, 9], *zip(*SCORED, strict=True)], strict=True)),
        "My pairs;;\n\nSentence1;Sentence2;Similarity\na b;c;4\n;;\nd;;0.5\ne;f;2\n",
    ],
)
def test_scored_pairs_are_read_in_any_form(source, tmp_path):
    if isinstance(source, str):
        (tmp_path / "pairs.csv").write_text(source)
        source = tmp_path / "pairs.csv"
    assert [(*texts.values(), score) for texts, score in fnets.read(source, task="match")] == SCORED


def test_pairs_need_no_label(tmp_path):
    (path := tmp_path / "pairs.csv").write_text("question,answer\n" + "".join(f"{a},{b}\n,\n" for a, b in PAIRS))
    columns = list(map(list, zip(*PAIRS, strict=True)))
    for source in (path, PAIRS, tuple(columns), dict(zip("xy", columns, strict=True))):
        data = fnets.read(source, task="match")
        assert ([tuple(texts.values()) for texts in data.texts], data.label_form) == (PAIRS, "none")
    assert "no labels" in repr(data) + data._repr_html_()
    table = {"a": ["x", "y"], "b": ["z", "w"], "grade": [1, 2]}
    with pytest.raises(ValueError, match="Cannot tell which two columns"):
        fnets.read(table, task="match")
    with pytest.raises(ValueError, match="'grade' .* could score the pairs.*label=False"):
        fnets.read(table, task="match", inputs=["a", "b"])
    assert fnets.read(table, task="match", inputs=["a", "b"], label=False).label_form == "none"
    with pytest.raises(ValueError, match="The pair in row 1 has no score"):
        fnets.read([("a", "b", 1), ("c", "d")], task="match")
    with pytest.raises(ValueError, match="takes pairs of texts"):
        fnets.fit(None, fnets.read([("a", "x"), ("b", "y")]), task="match")
    with pytest.raises(ValueError, match="Ngram learns from labels"):
        fnets.fit(fnets.models.Ngram(), PAIRS, task="match")


@pytest.mark.slow
def test_a_net_learns_to_match_alike_on_one_device_and_on_three():
    net = fnets.models.BOW(embedding=32, hidden=32, dense=32, dropout=0.0)
    options = {"task": "match", "epochs": 40, "batch_size": 7, "optimizer": optax.sgd, "learning_rate": 0.01}
    twice = PAIRS * 2  # A word that occurs once gets no id of its own.
    one, three = (fnets.fit(net, twice, **options, valid_fraction=0, devices=n, progress=False) for n in (1, 3))
    questions, answers = zip(*PAIRS, strict=True)
    assert_close(three.embed(questions), one.embed(questions), 2e-3)
    assert_close(np.linalg.norm(one.embed(questions), axis=1), np.ones(len(PAIRS)))
    assert [one.rank(question, answers, top=1)[0].index for question in questions] == list(range(len(PAIRS)))


@pytest.mark.slow
def test_match_on_the_command_line_from_scores_to_embeddings(tmp_path, capsys):
    def command(*arguments):
        options = parser.make_parser().parse_args(list(map(str, arguments)))
        commands._COMMANDS[options.command](options)
        return capsys.readouterr().out

    def write_pairs(name, end):
        rows = [("good", "film", 5), ("good", "bad", 0), ("a", "film", 1), ("bad", "a", 4)]
        (tmp_path / name).write_text("x,y,score\n" + "".join(f"{a}{end},{b},{score}\n" for a, b, score in rows))
        return tmp_path / name

    folder, model = write(tmp_path / "encoder", "mpnet", num_hidden_layers=1), tmp_path / "m.fnets"
    train, test = write_pairs("train.csv", ""), write_pairs("test.csv", " ")
    flags = ["--epochs=60", "--learning-rate=0.01", "--dropout=0", "--devices=1", "--json", "--valid", test]
    report = json.loads(command("train", train, "--task=match", "--model", folder, "--test", test, "-o", model, *flags))
    assert report["test"]["spearman"] == pytest.approx(1)
    assert json.loads(command("evaluate", model, test, "--json")) == report["test"]
    assert fnets.evaluate(fnets.pretrained(folder), test).spearman < 0.9
    lines = command("predict", model, test, "--text=y", "--json").splitlines()
    assert_close(np.array(json.loads(lines[1])["embedding"]), fnets.load(model).embed(["bad"])[0])
    with pytest.raises(ValueError, match="Cannot tell which column"):
        command("predict", model, test)


@pytest.mark.slow
def test_match_takes_negatives_streams_frames_and_a_validation_split():
    triples = [(*pair, "no answer") for pair in PAIRS]
    streamed = fnets.fit(BOW, triples * 8, task="match", shuffle_buffer=30, epochs=3, valid_fraction=0.2, **QUIET)
    assert streamed.history[-1]["loss"] < streamed.history[0]["loss"]
    assert 0 < streamed.history[-1]["valid_mrr"] <= 1
    frames = [(x, x[::-1] * 2) for x in random_like((6, 4, 2))]
    assert fnets.fit(BOW, frames, task="match", epochs=1, **QUIET).embed([frames[0][0]]).shape == (1, 128)


def test_an_encoder_keeps_its_published_pooling_unless_told_otherwise(tmp_path):
    write(tmp_path, "bert")
    steps = [{"type": f"sentence_transformers.models.{kind}", "path": ""} for kind in ("Transformer", "Pooling")]
    (tmp_path / "modules.json").write_text(json.dumps([steps[0], steps[1] | {"path": "pool"}]))
    (tmp_path / "pool").mkdir()
    (tmp_path / "pool" / "config.json").write_text('{"pooling_mode_cls_token": true}')

    def adapted(**fields):
        return fnets.recipes.recipe_for(fnets.models.Encoder.from_pretrained(tmp_path, **fields)).adapted(
            fnets.read([("a", "x")]), Match()
        )

    assert (adapted().pooling, adapted(pooling="mean").pooling) == ("first", "mean")
    with pytest.raises(ValueError, match="head_only leaves nothing to train"):
        adapted(head_only=True)
