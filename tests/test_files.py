import errno
import os
import signal
import subprocess
import sys

import pytest

from fnets.runtime import write_folder_atomically
from fnets.runtime.files import write_atomically


def write(path):
    with write_atomically(path) as file:
        file.write(b"new")


@pytest.mark.parametrize("name", ["pipe", "link"])
def test_what_is_no_regular_file_is_refused_and_stays(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    with pytest.raises(OSError, match=f"{name}': it is a device, a pipe or a socket"):
        write(tmp_path / name)
    assert (tmp_path / name).is_fifo() and sorted(os.listdir(tmp_path)) == ["link", "pipe"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_link_is_followed(tmp_path, exists):
    if exists:
        (tmp_path / "model").write_bytes(b"old")
    (tmp_path / "latest").symlink_to("model")
    write(tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink() and (tmp_path / "model").read_bytes() == b"new"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666])
def test_a_replaced_file_keeps_its_mode_even_while_it_is_written(tmp_path, mode):
    (tmp_path / "model").write_bytes(b"old")
    (tmp_path / "model").chmod(mode)
    with write_atomically(tmp_path / "model") as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == mode
    assert (tmp_path / "model").stat().st_mode & 0o777 == mode


def test_a_full_disk_is_reported_with_the_path(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="Cannot write '.*model': No space left"):
        write(tmp_path / "model")
    assert not os.listdir(tmp_path)


def test_sigterm_in_the_middle_of_writing_leaves_the_old_file_and_no_draft(tmp_path):
    program = """
import signal, sys
from fnets.runtime import write_atomically
with write_atomically(sys.argv[1]) as file:
    file.write(b"new")
    signal.raise_signal(signal.SIGTERM)
"""
    (tmp_path / "model").write_bytes(b"old")
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "model"]).returncode == -signal.SIGTERM
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def write_folder(path, *names):
    def is_ours(folder):
        return all(file.name.startswith("ours") for file in folder.iterdir())

    with write_folder_atomically(path, is_ours, "a test's folder") as draft:
        for name in names:
            (draft / name).write_text(name)


def test_a_folder_replaces_an_earlier_one_whole_and_keeps_its_mode(tmp_path):
    folder = tmp_path / "new" / "out"
    write_folder(folder, "ours-1", "ours-2")
    folder.chmod(0o700)
    write_folder(folder, "ours-3")
    assert os.listdir(folder) == ["ours-3"] and os.listdir(folder.parent) == ["out"]
    assert folder.stat().st_mode & 0o777 == 0o700


def test_a_folder_that_fails_leaves_the_earlier_one(tmp_path):
    write_folder(tmp_path / "out", "ours-1")
    with pytest.raises(FileNotFoundError):
        write_folder(tmp_path / "out", "ours-2", "missing/ours-3")
    assert os.listdir(tmp_path / "out") == ["ours-1"] and os.listdir(tmp_path) == ["out"]


def test_a_folder_never_takes_the_place_of_other_files(tmp_path, monkeypatch):
    write_folder(tmp_path / "out", "ours-1", "notes")
    with pytest.raises(FileExistsError, match="no part of a test's folder"):
        write_folder(tmp_path / "out", "ours-2")
    with pytest.raises(NotADirectoryError, match="a file has that name"):
        write_folder(tmp_path / "out" / "notes", "ours-2")
    monkeypatch.chdir(tmp_path / "out")
    with pytest.raises(OSError, match="the current folder"):
        write_folder(".", "ours-2")
    assert sorted(os.listdir()) == ["notes", "ours-1"]
