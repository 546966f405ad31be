import errno
import os
import signal
import subprocess
import sys

import pytest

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
