import os

import pytest

from fnets._core import write_atomically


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
