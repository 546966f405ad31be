"""Each step of `migrate`, on files of the releases that are altered to hold what the recorded ones lack."""

import json
from pathlib import Path

import pytest

import fnets
from fnets.runtime.archive import read_archive, write_archive
from fnets.runtime.migrate import DEFAULTS_FILE, read_artifact, read_checkpoint

HERE = Path(__file__).parent


def changed(name, target, change):
    kind = "checkpoint" if name.endswith(".checkpoint") else "artifact"
    manifest, parts = read_archive(HERE / name, kind, 2)
    version = manifest.pop("format_version")
    change(manifest)
    write_archive(target, kind, version, manifest, parts)
    return target


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("bow", "text", {}),
        ("tagger", "words", {}),
        ("bow-ids", "ids", {"size": 15, "levels": 1}),
        ("encoder", "text", {"max_length": 16, "reserved": 2, "cut": "right"}),
    ],
)
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_old_artifact_gets_its_input(release, name, kind, options):
    manifest, parts, _ = read_artifact(HERE / release / f"{name}.fnets")
    (entry,) = manifest["model"]["inputs"]
    assert (entry["name"], entry["kind"]) == ("ids", kind)
    assert entry["options"].items() >= options.items()
    assert ("ids/tokenizer.json" in parts) == (kind != "ids")
    assert "tokenizer.json" not in parts


def test_an_artifact_says_in_which_format_it_is_stored():
    formats = [
        fnets.export.inspect(HERE / name)["versions"]["format"] for name in ("0.1.0/bow.fnets", "0.2.0/tcn.fnets")
    ]
    assert formats == [1, 2]


def test_a_regression_far_from_zero_gets_no_offset_beside_that_in_its_program(tmp_path):
    path = changed("0.2.0/tabular.fnets", tmp_path / "m", lambda x: x["model"]["task_options"].update(mean=[1.7e9]))
    assert fnets.load(path).task_spec.offset.tolist() == [0]


def test_an_old_file_that_lacks_an_entry_is_damaged(tmp_path):
    path = changed("0.1.0/bow.fnets", tmp_path / "m", lambda manifest: manifest["model"].pop("task"))
    with pytest.raises(ValueError, match="is damaged.*it lacks 'task'"):
        fnets.load(path)


def defaults_of(path):
    return json.loads(read_checkpoint(path).parts[DEFAULTS_FILE])


def test_a_run_keeps_the_defaults_of_its_release():
    bow = defaults_of(HERE / "0.2.0/bow.checkpoint")
    assert (bow["settings"], bow["fields"], bow["takes_guessed_kinds"]) == ({"min_count": 1}, {}, False)
    assert bow["learning"] == {"robust": False, "joined": False, "subwords": False}
    assert defaults_of(HERE / "0.2.0/tabular.checkpoint")["fields"]["penalty"] == 0
    assert defaults_of(HERE / "0.2.0/ngram.checkpoint")["settings"] == {"min_count": 1, "learning_rate": 1.2}
    oldest = defaults_of(HERE / "0.1.0/ngram.checkpoint")
    assert oldest["fields"] == {"hinge": False, "unspaced": False}
    assert (oldest["settings"]["min_count"], oldest["settings"]["batch_size"]) == (1, 16)
    assert DEFAULTS_FILE not in read_checkpoint(HERE / "0.2.0/trainer.checkpoint").parts


def test_a_run_that_0_1_began_and_0_2_resumed_keeps_the_net_of_0_1(tmp_path):
    as_resumed = {"adapted": False, "module.hinge": None}
    path = changed("0.2.0/ngram.checkpoint", tmp_path / "c", lambda manifest: manifest["identity"].update(as_resumed))
    assert defaults_of(path)["fields"]["hinge"] is False
    assert "module.hinge" not in read_checkpoint(path).manifest["identity"]
