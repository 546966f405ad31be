import pytest

from fnets.ops import _tuning


@pytest.fixture(params=["cpu", "gpu"])
def tuning(request, quick_compiles):
    """The kernels' constants for each platform, whatever the test runs on."""
    with _tuning.tuned_for(request.param):
        yield _tuning.current()
