import functools

import pytest

import fnets
from tests.language import cases


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A function from a kind to its folder, which tests must leave as it is."""
    return functools.cache(lambda kind: cases.write(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def model_of(folder_of):
    """A function from a kind to its model, whose compilations the tests share."""
    return functools.cache(lambda kind: fnets.pretrained(folder_of(kind)))


@pytest.fixture
def changed(tmp_path, model_of):
    """A function from a kind and changes to its files, but for its weights, to a model."""

    def model(kind, **files):
        own = fnets.pretrained(cases.write(tmp_path / "changed", kind, **files))
        return own.replace(backend=model_of(kind).backend)

    return model
