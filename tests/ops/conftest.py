import pytest

from fnets.ops._kernels.tuning import current_tuning, tuned_for


@pytest.fixture(params=["cpu", "gpu"])
def tuning(request):
    """The kernels' constants for each platform, whatever the test runs on."""
    with tuned_for(request.param):
        yield current_tuning()
