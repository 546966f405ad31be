import pytest

import fnets
from fnets._engine import Replicas
from tests.export.specimens import built_in, quick_compile


@pytest.fixture(scope="module", autouse=True)
def compile_quickly():
    """These tests compile much and compute little."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Replicas, "compile", quick_compile)
        yield


@pytest.fixture(scope="session")
def bow():
    return built_in("BOW")


@pytest.fixture(scope="session")
def saved(bow, tmp_path_factory):
    path = tmp_path_factory.mktemp("artifacts") / "bow.fnets"
    fnets.save(bow, path)
    return path
