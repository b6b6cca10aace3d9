"""The examples' reader of digits."""

import contextlib
import gzip
import struct

import digits
import numpy as np
import pytest
from capped import capped
from fuzzing import damaged, fuzzing
from hypothesis import given
from hypothesis import strategies as st

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)
LABELS = np.uint8([7, 0, 9])


def header(*shape):
    return struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape)


def idx(array):
    return header(*array.shape) + array.tobytes()


def write_sets(folder, pattern="{}-{}-idx{}-ubyte", pack=bytes):
    for prefix, rows in ("train", slice(None)), ("t10k", slice(1, None)):
        for kind, array in ("images", IMAGES), ("labels", LABELS):
            (folder / pattern.format(prefix, kind, array.ndim)).write_bytes(pack(idx(array[rows])))


def test_bundled_digits_are_split_evenly():
    (_, training), (_, test) = digits.load()
    assert np.bincount(training).tolist() == [400] * 10 and np.bincount(test).tolist() == [100] * 10


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("pattern", ["{}-{}-idx{}-ubyte", "{}-{}-idx{}-ubyte.gz", "{}-{}.idx{}-ubyte"])
def test_idx_files_are_read(tmp_path, pattern, pack):
    write_sets(tmp_path, pattern, pack)
    np.testing.assert_equal(digits.load(tmp_path), ((IMAGES, LABELS), (IMAGES[1:], LABELS[1:])))


DAMAGE = {
    "empty": ("images-idx3", b"", "truncated"),
    "cut short": ("images-idx3", idx(IMAGES)[:-1], "truncated"),
    "gzip cut short": ("images-idx3", gzip.compress(idx(IMAGES))[:-100], "ended before"),
    "too long": ("images-idx3", idx(IMAGES) + b"\0", "goes on"),
    "web page": ("images-idx3", b"<html></html>", "not an IDX file"),
    "absurd count": ("images-idx3", header(2**32 - 1, 28, 28), "claims 4,294,967,295"),
    "no images": ("images-idx3", header(0, 28, 28), "claims 0"),
    "absurd shape": ("images-idx3", header(3, 2**31, 2**31), "have shape"),
    "too few labels": ("labels-idx1", idx(LABELS[:2]), "has 2 labels"),
    "unknown label": ("labels-idx1", idx(LABELS + 1), "label 10"),
}


@pytest.mark.parametrize(("name", "content", "reason"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_file_is_refused_by_name(tmp_path, name, content, reason):
    write_sets(tmp_path)
    (tmp_path / f"train-{name}-ubyte").write_bytes(content)
    with pytest.raises(digits.DataError, match=f"train-{name}-ubyte .*{reason}"):
        digits.load(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@fuzzing
@given(data=st.data())
def test_any_damage_gives_data_or_a_refusal(tmp_path, pack, data):
    path = tmp_path / "images"
    path.write_bytes(data.draw(damaged(pack(idx(IMAGES[:, :2, :2])))))
    with capped(), contextlib.suppress(digits.DataError):
        assert digits.read_idx(path, (2, 2)).shape[1:] == (2, 2)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(digits.DataError, match="has no train-images-idx3-ubyte"):
        digits.load(tmp_path)
