import csv
import io
import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import fnets
from fnets import _cli
from fnets._cli import cluster, commands, parser, training
from fnets._commands import predicting
from fnets._engine import replicas
from fnets.data import RowLayout
from fnets.runtime.inputs import tokens
from tests.export.specimens import MODULES, built_in, untrained
from tests.training.tiny import examples


def write(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    write(folder / "train.csv", [("text", "label"), *examples()])
    write(folder / "test.csv", [("text", "label"), *examples(10, seed=1)])
    write(folder / "odd.csv", [("text", "label"), ("fine", "pos"), ("dull", "meh")])
    write(folder / "one.csv", [("text", "label"), ("fine", "pos"), ("superb", "pos")])
    for name, last in (("ids", 2), ("more-ids", 9)):
        (folder / f"{name}.jsonl").write_text(f'{{"ids": [0], "label": "a"}}\n{{"ids": [{last}], "label": "b"}}\n')
    (folder / "empty.csv").touch()
    options = {"epochs": 10, "batch_size": 8, "valid_fraction": 0, "progress": False}
    fnets.save(fnets.fit(fnets.models.BOW(), examples(), **options), folder / "m.fnets", platforms=["cpu"])
    return folder


@pytest.fixture
def run(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(commands, "own_the_process", lambda: None)

    def run(line, given=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(given)))
        try:
            status = _cli.main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_train_prints_json_alone_and_evaluate_agrees(run):
    status, out, errors = run(
        "train train.csv -o new.fnets --model bow --epochs 3 --valid-fraction 0.25 --test test.csv --json"
    )
    result = json.loads(out)
    assert status == 0 and "epoch 3/3" in errors and result["resumed_from"] is None
    assert len(result["epochs"]) == 3 and {"loss", "seconds"} <= set(result["epochs"][0])
    assert result["best_epoch"] == fnets.load("new.fnets").best_epoch in (1, 2, 3)
    again = json.loads(run("evaluate new.fnets test.csv --json")[1])
    assert (again["examples"], again["accuracy"]) == (10, result["test"]["accuracy"])


def test_predict_gives_one_result_for_each_line_in_order(run, monkeypatch):
    monkeypatch.setattr(predicting, "_MOST_TEXTS", 4)
    lines = run("predict m.fnets", b"superb warm\ndull flat\n" * 4 + b"\nsuperb")[1].splitlines()
    assert lines[:8] == ["pos", "neg"] * 4 and len(lines) == 10 and lines[9] == "pos"


def test_predict_abstains_and_lists_the_best(run):
    assert run("predict m.fnets --min-confidence 1", b"fine\n")[1] == "\n"
    assert json.loads(run("predict m.fnets --min-confidence 1 --json", b"fine\n")[1])["label"] is None
    assert run("predict m.fnets --top 2", b"fine\ndull\n")[1] == "pos\tneg\nneg\tpos\n"
    heading, row = csv.reader(io.StringIO(run("predict m.fnets --top 2 --min-confidence 1 --csv", b"fine\n")[1]))
    assert (heading[1], row[1], heading[-1], row[-1]) == ("label", "", "top", "pos|neg")
    assert run("predict m.fnets --threshold neg:0", b"fine\n")[1] == "neg\n"
    for flags, message in [("--threshold f1", "fnets decide"), ("--span-confidence", "cannot apply to the task")]:
        status, _, error = run(f"predict m.fnets {flags}", b"fine\n")
        assert status == 2 and message in error


@pytest.mark.filterwarnings("ignore:.*also occur in the training data")
def test_decide_writes_an_artifact_that_evaluate_follows(run):
    status, _, said = run("decide m.fnets test.csv --threshold neg:recall=1 --min-confidence 0.1 -o d.fnets")
    assert status == 0
    assert "100.00% answered" in said
    assert list(json.loads(run("inspect d.fnets --json")[1])["thresholds"]) == ["neg"]
    assert "min confidence 0.1" in run("inspect d.fnets")[1].splitlines()
    report = json.loads(run("evaluate d.fnets test.csv --json")[1])
    assert report["by_label"]["neg"]["recall"] == report["coverage"] == 1


def test_predict_counts_texts_over_the_whole_input(run, folder, monkeypatch):
    monkeypatch.setattr(predicting, "_MOST_TEXTS", 4)
    (folder / "many.txt").write_text("fine\n" * 6 + "zzz\n")
    assert "first text 6 (from 0)" in run("predict m.fnets many.txt")[2]
    (folder / "mixed.jsonl").write_text('{"text": "fine"}\n' * 5 + '{"text": [1, 2]}\n')
    assert "Counting from text 4 (from 0), where the output stops: Text 1 " in run("predict m.fnets mixed.jsonl")[2]
    monkeypatch.setattr(tokens, "MAX_LENGTH", 3)
    (folder / "long.txt").write_text("fine\n" * 5 + "fine fine fine fine\n")
    assert "error: Text 5 has 4 tokens" in run("predict m.fnets long.txt")[2]


@pytest.mark.parametrize("line", ["predict m --csv f", "predict m --csv -- f", "decide m --threshold f1 f -o x"])
def test_a_flag_may_come_before_an_optional_file(line):
    assert parser.make_parser().parse_args(line.split()).file == "f"


def test_a_models_name_may_have_capitals():
    options = parser.make_parser().parse_args(["train", "f", "-o", "x", "--model", "CNN"])
    assert isinstance(training._module(options.model, options), fnets.models.CNN)


@pytest.mark.parametrize("flag", ["--valid", "--test"])
def test_an_empty_name_is_refused(run, flag):
    status, _, errors = run(f"train train.csv -o x.fnets {flag} ''")
    assert status == 2 and f"{flag} is empty" in errors


def test_a_number_is_no_formula():
    numbers, formulas = ["-2.07e+07", "-.5", "+3.", "-1E-5"], ["-1+1", "-1e5+A1", "-e5", "-."]
    assert list(map(predicting._without_formulas, numbers + formulas)) == numbers + [f"'{cell}" for cell in formulas]


def test_predict_joins_words_as_train_does(run, folder):
    (folder / "words.jsonl").write_text('{"tokens": ["superb", "warm"]}\n{"tokens": ["dull", "flat"]}\n')
    rows = list(csv.reader(io.StringIO(run("predict m.fnets words.jsonl --csv")[1])))
    assert [row[:2] for row in rows[1:]] == [["superb warm", "pos"], ["dull flat", "neg"]]


@pytest.mark.slow
def test_train_goes_on_from_an_artifact(run):
    flags = "--start-from m.fnets --frozen emb --frozen fc0 --warmup 0.5 --dropout 0.1 --epochs 2"
    assert run(f"train train.csv -o further.fnets {flags}")[0] == 0
    start, further = fnets.load("m.fnets"), fnets.load("further.fnets")
    same = [np.array_equal(start.params[name]["w"], further.params[name]["w"]) for name in ("emb", "fc0", "fc1")]
    assert same == [True, True, False] and further.module.dropout == 0.1


@pytest.mark.slow
def test_an_artifact_remembers_its_columns(run, folder):
    rows = [("Comment", "Title", "What", "Queue"), *(("warm", "the", text, label) for text, label in examples())]
    write(folder / "tickets.csv", rows)
    flags = "--text Title --text What --label Queue --model bow --epochs 10 --batch-size 8 --valid-fraction 0"
    errors = run(f"train tickets.csv -o t.fnets {flags}")[2].splitlines()
    assert errors[0] == "Read 48 examples with 2 labels; texts from 'Title' + 'What', labels from 'Queue'."
    assert errors[-1].endswith(" kB).")
    assert fnets.export.inspect("t.fnets")["columns"] == {"text": ["Title", "What"], "label": "Queue"}
    assert json.loads(run("evaluate t.fnets tickets.csv --json")[1])["accuracy"] > 0.9
    assert fnets.evaluate(fnets.load("t.fnets"), "tickets.csv").accuracy > 0.9
    write(folder / "new.csv", [("text", "what", "title"), ("superb warm", "dull flat", "the")])
    assert run("predict t.fnets new.csv") == (0, "neg\n", "")
    assert run("predict t.fnets new.csv --text text") == (0, "pos\n", "")
    write(folder / "new.csv", [("Comment", "Agent"), ("superb warm", "Ann")])
    assert "trained on 'Title', 'What', which 'new.csv' lacks" in run("predict t.fnets new.csv")[2]


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.parquet"])
def test_predictions_stand_beside_the_other_columns(run, folder, name):
    names, cells = ["=id", "body", "label"], [["=1+1", "superb warm", None], ["T-2", "dull flat", -3]]
    objects = [dict(zip(names, row, strict=True)) for row in cells]
    write(folder / "rows.csv", [names, *cells])
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, objects)))
    if name.endswith("parquet"):
        pytest.importorskip("pyarrow.parquet").write_table(sys.modules["pyarrow"].Table.from_pylist(objects), name)
    assert [row[:4] for row in csv.reader(io.StringIO(run(f"predict m.fnets {name} --csv")[1]))] == [
        ["'=id", "body", "input label", "label"],
        ["'=1+1", "superb warm", "", "pos"],
        ["T-2", "dull flat", "-3", "neg"],
    ]


def test_no_texts_give_a_heading_alone(run):
    assert run("predict m.fnets --csv")[1].split() == ["text,label,p(neg),p(pos)"]


def test_each_file_of_a_folder_is_named_with_its_result(run, folder):
    (folder / "inbox").mkdir()
    (folder / "inbox/a.txt").write_text("superb\nwarm")
    (folder / "inbox/b.txt").write_text("dull flat")
    assert run("predict m.fnets inbox")[1] == "a.txt\tpos\nb.txt\tneg\n"
    assert json.loads(run("predict m.fnets inbox --json")[1].splitlines()[1])["file"] == "b.txt"
    assert "b.txt,dull flat,neg," in run("predict m.fnets inbox --csv")[1]


def test_a_text_in_place_of_a_file_is_told_to_come_by_pipe(run, capsys):
    assert _cli.main(["predict", "m.fnets", "a fine film"]) == 2 and "pipe it in" in capsys.readouterr().err


def test_a_spreadsheet_gets_text_and_no_formula(run, folder):
    write(folder / "texts.csv", [("text",), ('=HYPERLINK("x") fine',), ("@dull\nflat",), ("-5 fine",)])
    rows = list(csv.reader(io.StringIO(run("predict m.fnets texts.csv --csv")[1])))
    assert [row[0] for row in rows] == ["text", '\'=HYPERLINK("x") fine', "'@dull\nflat", "'-5 fine"]
    assert rows[0][1:] == ["label", "p(neg)", "p(pos)"] and float(rows[1][2]) + float(rows[1][3]) == pytest.approx(
        1, 1e-4
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train missing.csv -o x.fnets", "missing.csv"),
        ("train train.csv -o x.fnets --label stars", "stars"),
        ("train empty.csv -o x.fnets", "empty"),
        ("train one.csv -o x.fnets", "only one label"),
        ("train train.csv -o x.fnets --test odd.csv", "'meh' at line 3"),
        ("train train.csv -o nowhere/x.fnets", "no folder 'nowhere'"),
        ("train train.csv -o train.csv", "would replace it"),
        ("train train.csv -o test.csv --tokenizer test.csv", "given as --tokenizer"),
        ("train train.csv -o test.csv --vectors ./test.csv", "given as --vectors"),
        ("decide m.fnets test.csv --threshold f1 -o test.csv", "given as FILE"),
        ("decide m.fnets '' --threshold recall=1 -o x.fnets", "decide MODEL FILE --threshold recall=1"),
        ("decide m.fnets test.csv --min-confidence 0.6 -o x.fnets", "Leave the file out"),
        ("decide m.fnets --threshold 0.5 --per-label -o x.fnets", "--per-label fits a goal"),
        ("predict m.fnets --top 2 --min-confidence 0.9", "whatever --min-confidence"),
        ("train train.csv -o x.fnets --model seq2sq --beam 2", "no model 'seq2sq'"),
        ("train train.csv -o x.fnets --model bow --dropout 1.5", "dropout"),
        ("train train.csv -o x.fnets --epochs many", "--epochs"),
        ("train train.csv -o x.fnets --platform abacus", "abacus"),
        ("train train.csv -o x.fnets --processes 2", "go together"),
        ("train train.csv -o x.fnets --epoch 1", "unrecognized arguments: --epoch"),
        ("train ids.jsonl -o x.fnets --test more-ids.jsonl", "vocab_size of 10 or more"),
        ("evaluate m.fnets odd.csv", "'meh' at line 3"),
        ("evaluate test.csv m.fnets", "The model comes first"),
        ("evaluate owner/model test.csv", "save it first: fnets pretrained 'owner/model'"),
        ("predict m.fnets -o out.csv", "fnets predict --help"),
        ("predict m.fnets test.csv --csv --text body", "no column 'body'"),
        ("predict train.csv", "not an fnets artifact"),
    ],
)
def test_a_mistake_gives_one_message_before_any_training(run, line, message):
    status, out, errors = run(line)
    assert (status, out) == (2, "") and message in errors and len(errors.splitlines()) == 1, errors


@pytest.mark.slow
def test_a_new_process_answers_each_line_as_it_comes(folder):
    command = [sys.executable, "-m", "fnets", "predict", folder / "m.fnets", "--json"]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as child:
        try:
            print("a superb film", file=child.stdin, flush=True)
            answer = json.loads(child.stdout.readline())
            child.stdin.close()
            assert child.wait(60) == 0
        finally:
            child.kill()
    expected = fnets.load(folder / "m.fnets").probabilities(["a superb film"])[0]
    assert answer["label"] == "pos"
    np.testing.assert_allclose([answer["probabilities"][label] for label in ("neg", "pos")], expected, atol=1e-5)


def test_help_does_not_wait_for_jax():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fnets", "--help"], capture_output=True, text=True
    )
    assert "train" in result.stdout and "fnets._cli" in result.stderr and " jax" not in result.stderr


@pytest.mark.parametrize("cell", ["ok;=1+1;", "ok;@SUM(A1)", "ok\t+1+1", 'ok; "=1+1"', "ok\n=1+1", " =1+1"])
def test_no_separator_that_a_spreadsheet_splits_at_starts_a_formula(run, folder, cell):
    write(folder / "texts.csv", [("text", "note"), ("fine", cell)])
    out = run("predict m.fnets texts.csv --csv")[1]
    assert not any(re.match(r'[\s"]*[=+@-]', part) for part in re.split("[,;\t\n]", out))
    assert list(csv.reader(io.StringIO(out)))[1][1].replace("'", "") == cell


@pytest.mark.slow
def test_labels_reach_a_file_as_they_were_in_utf_8_whatever_the_locale(tmp_path):
    label = "می\u200cشود Zoë"
    fnets.save(untrained(MODULES["BOW"].clone(classes=1), labels=[label]), tmp_path / "m", platforms=["cpu"])
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "XDG_CACHE_HOME": str(tmp_path)}

    def predict(*flags):
        command = [sys.executable, "-m", "fnets", "predict", tmp_path / "m", *flags]
        return subprocess.run(command, input=b"w1\n", capture_output=True, env=os.environ | ascii_only, check=True)

    assert predict().stdout.decode() == f"{label}\n"
    entries = list(tmp_path.glob("fnets/compiled/*-cache"))
    (untimed := tmp_path / "fnets/compiled/other-0-cache").write_bytes(b"a killed process left no time of its use")
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:20])
    healed = predict("--csv")
    assert healed.stdout.decode().endswith(f"w1,{label},1\r\n") and healed.stderr == b""
    assert entries and all(
        not entry.exists() or entry.stat().st_size > 20 for entry in entries if "forward" in entry.name
    )
    assert not untimed.exists()


def test_csv_rows_keep_one_line_end_where_text_files_get_two(folder):
    windows = io.TextIOWrapper(io.BytesIO(), newline="\r\n")
    predicting.write_predictions(
        fnets.load(folder / "m.fnets"), [("fine", None)], RowLayout(), windows, "csv", prompt=False
    )
    assert windows.buffer.getvalue().count(b"\r") == windows.buffer.getvalue().count(b"\r\n") == 2


@pytest.mark.parametrize("bug", [lambda *_: int("x"), lambda *_: np.zeros(2) + np.zeros(3), lambda *_: len(5)])
def test_a_bug_is_not_called_the_users_mistake(run, monkeypatch, bug):
    monkeypatch.setattr(fnets.tasks.Classify, "decode", bug)
    status, _, errors = run("predict m.fnets", b"fine\n")
    assert status == 1 and "Traceback" in errors and "a bug in fnets" in errors


def test_an_input_past_the_limit_or_the_memory_gives_one_message(run, monkeypatch):
    monkeypatch.setattr(replicas, "usable_memory", lambda: 1000)
    status, _, errors = run("predict m.fnets", b"fine " * 70_000)
    assert status == 2 and "Out of memory" in errors and len(errors.splitlines()) == 1
    monkeypatch.setattr(tokens, "MAX_LENGTH", 99)
    assert "Text 1 has 100 tokens, and the limit is 99" in run("predict m.fnets", b"fine\n" + b"fine " * 100)[2]


@pytest.mark.parametrize(
    ("host", "given", "expected"),
    [("127.0.0.1", "", "127.0.0.1:0"), ("node0", "127.0.0.1:0", "127.0.0.1:0"), ("node0", "", r"(\[::\]|0.0.0.0):0")],
)
def test_process_0_listens_where_jax_would(monkeypatch, host, given, expected):
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", given)
    monkeypatch.setattr(cluster.socket, "create_server", lambda *_, **__: io.BytesIO())
    assert re.fullmatch(expected, cluster._bind_address(host, 0))


def test_a_second_label_flag_is_refused_for_a_classifier(run):
    status, _, errors = run("evaluate m.fnets test.csv --label nothing --label label --json")
    assert status == 2 and "--label" in errors


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        ("a|'x|y'\nb|'z'\n", '--separator | --quoting "\'" --no-header --text 1 --label 0', [("x|y", "a"), ("z", "b")]),
        ("p,q\ntext,label\nfine,a\n", "--header 2 --format csv", [("fine", "a")]),
        ("text,label\nfine,1\ndull,0\n", "--label-names no,yes", [("fine", "yes"), ("dull", "no")]),
        ("text,label\nfine,a\ndull,A\n", "--no-merge-labels", [("fine", "a"), ("dull", "A")]),
        ("text,p,q\nx,1,0\ny,1,1\n", "--label p --label q --task multilabel", [("x", ["p"]), ("y", ["p", "q"])]),
        ("n,word,tag\n1,a,O\n1,b,B-X\n2,c,O\n", "--sentence n", [(["a", "b"], ["O", "B-X"]), (["c"], ["O"])]),
    ],
)
def test_the_options_of_read_are_flags(run, folder, monkeypatch, content, flags, expected):
    class Read(BaseException):
        pass

    def fit(module, data, **_):
        raise Read(list(data))

    monkeypatch.setattr(training, "fit", fit)
    (folder / "table.txt").write_text(content)
    with pytest.raises(Read) as read:
        run(f"train table.txt -o never.fnets {flags}")
    assert read.value.args[0] == expected


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "name"), [("--json", "tagged.jsonl"), ("--csv", "tagged.csv")])
def test_a_taggers_answers_can_be_read_back(run, folder, flag, name):
    model, texts = built_in("Tagger"), ["w1 w2, w3  w4", "w5 😀 w6", "w7 w8 w9 w10 w11"]
    fnets.save(model, folder / "tagger.fnets", platforms=["cpu"])
    write(folder / "raw.csv", [("text",), *zip(texts)])
    status, out, _ = run(f"predict tagger.fnets raw.csv {flag}")
    (folder / name).write_text(out, encoding="utf-8")
    data = fnets.read(folder / name)
    inside = [[[tag != "O" for tag in tags] for tags in each] for each in (data.labels, model.predict(texts))]
    assert status == 0 and inside[0] == inside[1] and any(map(any, inside[0]))
    assert data.texts[0] == ["w1", "w2", ",", "w3", "w4"]
