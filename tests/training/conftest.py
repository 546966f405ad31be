import pytest


@pytest.fixture(scope="module", autouse=True)
def _with_shared_compilations(shared_compilations):
    pass
