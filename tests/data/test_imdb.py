"""Fetching IMDB, from a server of the test's own on loopback."""

import functools
import hashlib
import http.server
import io
import tarfile
import threading

import pytest

from fnets.data import _imdb, fetch_imdb


@functools.cache
def archive():
    files = {
        f"aclImdb/{s}/{c}/{n}_7.txt": f'{s} "{c}", {n}'
        for s in ("train", "test")
        for c in ("pos", "neg")
        for n in (10, 2)
    }
    files |= {"aclImdb/train/unsup/0_0.txt": "no label", "../escaped.txt": "outside"}
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
        link = tarfile.TarInfo("aclImdb/train/pos/3_7.txt")
        link.type, link.linkname = tarfile.SYMTYPE, "../../../../elsewhere"
        tar.addfile(link)
    return out.getvalue()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    done = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            body = b"<html>Sign in</html>" if self.path == "/page" else archive()
            self.send_response(404 if self.path == "/absent" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:50] if self.path in ("/cut", "/stalled") else body)
            if self.path == "/stalled":
                done.wait(10)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = 0, f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        done.set()
        server.shutdown()
        thread.join()


def files_under(folder):
    return sorted(path.name for path in folder.rglob("*") if not path.is_dir())


def test_it_downloads_once_and_writes_only_its_two_files(server, tmp_path, capsys):
    for _ in range(2):
        train, test = fetch_imdb(url=f"{server.url}/imdb.tar.gz", cache=tmp_path / "a" / "cache")
        assert list(train) == [(f'train "{c}", {n}', c) for c in ("neg", "pos") for n in (2, 10)]
        assert test[0] == ('test "neg", 2', "neg")
    assert server.requests == 1
    assert files_under(tmp_path) == ["test.csv.gz", "train.csv.gz"]
    assert "Downloading IMDB" in capsys.readouterr().err


def test_the_download_from_the_default_address_must_match_its_checksum(server, tmp_path, monkeypatch):
    url = f"{server.url}/imdb.tar.gz"
    monkeypatch.setattr(_imdb, "_URL", url)
    with pytest.raises(ValueError, match="checksum"):
        fetch_imdb(url=url, cache=tmp_path, progress=False)
    assert files_under(tmp_path) == []
    monkeypatch.setattr(_imdb, "_SHA256", hashlib.sha256(archive()).hexdigest())
    assert len(fetch_imdb(url=url, cache=tmp_path, progress=False)[0]) == 4


def test_a_copy_on_disk(tmp_path):
    (tmp_path / "copy.tar.gz").write_bytes(archive())
    assert len(fetch_imdb(url=(tmp_path / "copy.tar.gz").as_uri(), cache=tmp_path, progress=False)[1]) == 4


@pytest.mark.parametrize(
    "path, error, message",
    [
        ("absent", OSError, "404"),
        ("cut", OSError, "50 bytes read"),
        ("stalled", TimeoutError, "larger timeout"),
        ("page", ValueError, "not the IMDB archive"),
    ],
)
def test_a_failure_leaves_nothing(server, tmp_path, path, error, message):
    with pytest.raises(error, match=message):
        fetch_imdb(url=f"{server.url}/{path}", cache=tmp_path, timeout=0.2 if path == "stalled" else 60, progress=False)
    assert files_under(tmp_path) == []
