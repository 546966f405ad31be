import pytest

import fnets
from fnets._artifacts import _saved_functions
from fnets._inference import _compiled, _scoring
from tests.export.specimens import built_in


@pytest.fixture(scope="module", autouse=True)
def compile_quickly():
    """These tests compile much and compute little."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (_scoring, _saved_functions):
            patch.setattr(module, "jit_for", lambda *given, quickly: _compiled.jit_for(*given, quickly=True))
        yield


@pytest.fixture(scope="session")
def bow():
    return built_in("BOW")


@pytest.fixture(scope="session")
def saved(bow, tmp_path_factory):
    path = tmp_path_factory.mktemp("artifacts") / "bow.fnets"
    fnets.save(bow, path)
    return path
