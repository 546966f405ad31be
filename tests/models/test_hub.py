"""Models by their hub names, against a mock hub on loopback whose branch can move."""

import hashlib
import http.server
import re
import threading

import pytest

import fnets
from fnets._cli.describing import describe_artifact
from fnets.models import Encoder
from tests.models import pretrained_cases as cases
from tests.support import assert_close

constants = pytest.importorskip("huggingface_hub.constants")

NAME = "synthetic/tiny"
OLD = "a" * 40
NEW = "b" * 40
CLASSIFIER = {"config.json": {"head": "Sequence"}, "modules.json": None}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        request = re.fullmatch(f"/{NAME}/resolve/([^/]+)/(.+)", self.path)
        if request is None:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.branches.get(request[1], request[1])
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        hub.branches |= hub.later_branches
        path = hub.commits[commit] / request[2]
        if not path.is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = path.read_bytes()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body)

    do_GET = do_HEAD

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`commits` has a folder for each commit. `later_branches` take effect after the next request."""
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits = {}
        server.branches = {"main": OLD}
        server.later_branches = {}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def with_two_commits(hub, tmp_path):
    """The newer has other labels and other weights."""
    newer = {"config.json": {"head": "Sequence", "labels": ("pos", "neg"), "depth": 2}}
    hub.commits[OLD] = cases.write(tmp_path / "old", CLASSIFIER)
    hub.commits[NEW] = cases.write(tmp_path / "new", CLASSIFIER | newer)


def download(*files):
    from huggingface_hub import hf_hub_download

    for file in files:
        hf_hub_download(NAME, file)


@pytest.mark.parametrize("is_config_cached", [False, True])
def test_all_files_come_from_one_commit(is_config_cached, hub, tmp_path):
    with_two_commits(hub, tmp_path)
    if is_config_cached:
        download("config.json")
        hub.branches["main"] = NEW
    else:
        hub.later_branches = {"main": NEW}
    model = fnets.pretrained(NAME)
    assert (model.labels, model.module.commit) == (["neg", "pos"], OLD)
    assert_close(model.params, fnets.pretrained(hub.commits[OLD]).params, 0)
    assert fnets.pretrained(NAME, revision=NEW).labels == ["pos", "neg"]


@pytest.mark.slow
def test_training_keeps_to_the_commit_and_the_artifact_records_it(hub, tmp_path, standard_promotion):
    with_two_commits(hub, tmp_path)
    encoder = Encoder.from_pretrained(NAME, head_only=True, linear_probe=False)
    hub.branches["main"] = NEW
    download("model.safetensors")  # Another program moves the cache on.
    model = fnets.fit(encoder, [("good", "pos"), ("bad", "neg")], epochs=1, devices=1, progress=False)
    assert_close(model.params["encoder"], fnets.pretrained(hub.commits[OLD]).params["encoder"], 0)
    fnets.save(model, tmp_path / "tuned.fnets", platforms=["cpu"])
    facts = fnets.export.inspect(tmp_path / "tuned.fnets")
    assert (facts["source"], facts["commit"]) == (NAME, OLD)
    assert f"commit      {OLD}" in describe_artifact(facts)


def test_a_tag_is_resolved_and_what_the_hub_lacks_is_named(hub, tmp_path):
    with_two_commits(hub, tmp_path)
    hub.branches["v2"] = NEW
    assert Encoder.from_pretrained(NAME, revision="v2").commit == NEW
    with pytest.raises(FileNotFoundError, match="for that name and the revision 'v3'"):
        fnets.pretrained(NAME, revision="v3")
    with pytest.raises(FileNotFoundError, match="the hub gives no config.json for that name. Check the name"):
        fnets.pretrained("synthetic/absent")
    with pytest.raises(ValueError, match="is a folder, and only a model on the hub has a revision"):
        fnets.pretrained(hub.commits[OLD], revision=OLD)
    download("config.json")
    del hub.commits[OLD]
    with pytest.raises(FileNotFoundError, match="If the hub has dropped that commit"):
        fnets.pretrained(NAME)


def test_an_encoder_in_a_subfolder_is_found(hub, tmp_path):
    steps = cases.steps("Transformer", "Pooling", encoder="0_Transformer")
    hub.commits[OLD] = cases.write(tmp_path / "old", {"modules.json": steps})
    assert fnets.pretrained(NAME).module.commit == OLD


def test_offline_a_file_that_may_hold_a_setting_must_be_cached(hub, tmp_path, monkeypatch):
    hub.commits[OLD] = cases.write(tmp_path / "old", {cases.POOL: cases.pool(pooling_mode_cls_token=True)})
    fnets.pretrained(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fnets.pretrained(NAME).module.pooling == "first"
    with pytest.raises(ConnectionError, match="could not be downloaded.*copy the model's folder"):
        fnets.pretrained(NAME, revision=NEW)
    for file in (cases.POOL, "modules.json"):
        (tmp_path / "cache" / "models--synthetic--tiny" / "snapshots" / OLD / file).unlink()
        with pytest.raises(ConnectionError, match=f"its {file} is not in the cache"):
            fnets.pretrained(NAME)
    assert (
        fnets.recipes.recipe_for(Encoder.from_pretrained(NAME)).tokenizer().vocab_size == 13
    )  # A new head needs neither file.


def test_offline_a_classifier_needs_no_files_of_sentence_transformers(hub, tmp_path, monkeypatch):
    with_two_commits(hub, tmp_path)
    fnets.pretrained(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for file in ("modules.json", "adapter_config.json"):
        (tmp_path / "cache" / "models--synthetic--tiny" / ".no_exist" / OLD / file).unlink()
    assert fnets.pretrained(NAME).labels == ["neg", "pos"]
