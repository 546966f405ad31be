import io
import json
import struct
import tracemalloc
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest

import fnets
from fnets.runtime import archive as archives
from fnets.runtime.archive import DamagedFile, read_archive, write_archive
from fnets.runtime.arrays import pack_arrays, unpack_arrays
from fnets.runtime.migrate import ARTIFACT_VERSION
from tests.export.specimens import altered

PARTS = {"noise": np.random.default_rng(0).bytes(60), "zeros": bytes(5000), "empty": b""}


@pytest.fixture
def small(tmp_path):
    write_archive(tmp_path / "small", "sample", 1, {"a": [1]}, PARTS)
    return tmp_path / "small"


def test_only_parts_that_shrink_are_compressed_and_equal_contents_give_equal_bytes(small, tmp_path):
    assert read_archive(small, "sample", 1) == ({"a": [1], "format_version": 1}, PARTS)
    with zipfile.ZipFile(small) as archive:
        assert archive.getinfo("noise").compress_type == zipfile.ZIP_STORED
        assert archive.getinfo("zeros").compress_size < 100
    write_archive(tmp_path / "again", "sample", 1, {"a": [1]}, PARTS)
    assert (tmp_path / "again").read_bytes() == small.read_bytes()


def test_every_flipped_bit_is_noticed_or_harmless_and_every_cut_is_noticed(small):
    whole, expected = small.read_bytes(), read_archive(small, "sample", 1)
    noticed = 0
    for bit in range(8 * len(whole)):
        flipped = bytearray(whole)
        flipped[bit // 8] ^= 1 << bit % 8
        try:
            assert read_archive(bytes(flipped), "sample", 1) == expected
        except DamagedFile:
            noticed += 1
    assert noticed > 4 * len(whole)
    for length in range(len(whole)):
        with pytest.raises(DamagedFile):
            read_archive(whole[:length], "sample", 1)


def test_a_fuzzed_artifact_is_refused_by_name_or_is_the_same(saved, tmp_path):
    whole, expected = saved.read_bytes(), read_archive(saved, "artifact", ARTIFACT_VERSION)
    rng, path, refused = np.random.default_rng(0), tmp_path / "fuzzed.fnets", 0
    for trial in range(600):
        data = bytearray(whole)
        at = int(rng.integers(len(data) - 600 if trial % 2 else 0, len(data)))  # The directory is at the end.
        if trial % 3:
            data[at] ^= 1 << rng.integers(8)
        else:
            data[at : at + rng.integers(9)] = rng.bytes(rng.integers(9))
        path.write_bytes(data)
        try:
            contents = read_archive(path, "artifact", ARTIFACT_VERSION)
        except DamagedFile:
            with pytest.raises(ValueError, match="fuzzed.fnets' is damaged"):
                fnets.load(path)
            refused += 1
        else:
            assert contents == expected
    assert 400 < refused < 600
    assert [file.name for file in tmp_path.iterdir()] == ["fuzzed.fnets"]


def test_a_manifest_that_lacks_or_mistypes_any_entry_gives_one_clear_error_or_loads(saved, tmp_path):
    manifest, _ = read_archive(saved, "artifact", ARTIFACT_VERSION)
    entries = [(key, inner) for key in ("model", "signature", "weights", "programs") for inner in manifest[key]]
    refused = 0
    for (key, inner), value in ((entry, value) for entry in entries for value in (..., 7, [[]])):

        def change(manifest, _, key=key, inner=inner, value=value):
            manifest[key].pop(inner) if value is ... else manifest[key].update({inner: value})

        try:
            fnets.load(altered(saved, tmp_path / "odd.fnets", change))
        except ValueError as error:
            assert "odd.fnets" in str(error)
            refused += 1
    assert refused > len(entries)


def test_declared_sizes_meet_the_limits_before_anything_is_allocated(small, saved, tmp_path):
    whole = small.read_bytes()
    for name, message in ((b"zeros", "limit is 1,073,741,824"), (b"noise", "more bytes than it has")):
        data = bytearray(whole)
        struct.pack_into("<I", data, data.rindex(name) - 22, 3 << 30)  # Its size in the directory.
        tracemalloc.start()
        with pytest.raises(DamagedFile, match=message):
            read_archive(bytes(data), "sample", 1)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 1 << 24

    def vast_capacity(manifest, _):
        manifest["signature"]["inputs"][0]["arrays"][1]["shape"] = [10**12]

    def vast_weights(_, parts):
        header = json.dumps({"w": {"dtype": "F32", "shape": [10**11], "data_offsets": [0, 4 * 10**11]}}).encode()
        parts["weights.safetensors"] = struct.pack("<Q", len(header)) + header

    for change, message in ((vast_capacity, "limit is 16,777,216"), (vast_weights, "arrays cannot be read")):
        with pytest.raises(DamagedFile, match=message):
            fnets.load(altered(saved, tmp_path / "vast.fnets", change))


def test_the_writer_keeps_to_the_limit_of_the_reader(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MOST_INFLATED_BYTES", 8000)
    parts = {"one": bytes(5000), "two": bytes(5000)}
    write_archive(tmp_path / "a", "sample", 1, {}, parts)
    assert read_archive(tmp_path / "a", "sample", 1)[1] == parts


def test_a_part_that_was_replaced_fails_its_checksum(small):
    repacked = io.BytesIO()
    with zipfile.ZipFile(small) as old, zipfile.ZipFile(repacked, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[:: -1 if name == "noise" else 1])
    with pytest.raises(DamagedFile, match="'noise' does not match its checksum"):
        read_archive(repacked.getvalue(), "sample", 1)


def test_other_files_are_refused_by_name(small, saved, tmp_path):
    with pytest.raises(ValueError, match="newer.fnets' is an fnets artifact of format version 4.*Upgrade") as caught:
        fnets.load(altered(saved, tmp_path / "newer.fnets", lambda *_: None, version=4))
    assert not isinstance(caught.value, DamagedFile)
    with pytest.raises(ValueError, match="'fnets sample' file, not an fnets artifact"):
        fnets.load(small)
    with pytest.raises(FileNotFoundError, match="absent.fnets"):
        fnets.load(tmp_path / "absent.fnets")
    for content, reason in (
        (b"", "empty"),
        (b"text,label\n", "no ZIP file"),
        (saved.read_bytes()[:-1], "end is missing"),
    ):
        (tmp_path / "x").write_bytes(content)
        with pytest.raises(DamagedFile, match=reason):
            fnets.load(tmp_path / "x")


@pytest.mark.parametrize("dtype", ["bool", "uint64", "bfloat16", "float8_e4m3fn", "int4", "complex64", "complex128"])
def test_arrays_keep_their_dtypes_shapes_and_values(dtype):
    grid = np.arange(6).reshape(2, 3).astype(jnp.dtype(dtype))
    arrays = {"transposed": grid.T, "scalar": np.asarray(grid[1, 1]), "none": grid[:0]}
    for name, array in unpack_arrays(pack_arrays(arrays)).items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)
