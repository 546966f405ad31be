"""Every test runs on four CPU devices, with no implicit change of rank or dtype.

Compiling is most of the tests' time, so by default they and the processes that they start use the settings that compile
quickest. FNETS_TEST_COMPILER=stock turns those off, which gives the machine code that users get. Compiled programs are
kept in pytest's cache for later runs, and `pytest --cache-clear` removes them.
"""

import gc
import os
from pathlib import Path

import jax
import pytest

from fnets._core import forget_compilations
from tests.support import STOCK_COMPILER

ONE_THREAD = "--xla_cpu_parallel_codegen_split_count=1"  # The workers already keep every core busy.
QUICK_FLAGS = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
if jax.__version_info__ < (0, 11):  # Later versions have only the new code generator.
    QUICK_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join(
    [os.environ.get("XLA_FLAGS", ""), ONE_THREAD, *([] if STOCK_COMPILER else QUICK_FLAGS)]
)
gc.set_threshold(100_000, 20, 100)  # Tracing makes many small objects, and little garbage.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_configure(config):
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """A `thinned` test is slow in all its cases but those whose ids hold one of the marker's words, or the first."""
    seen = set()
    for item in items:
        if (marker := item.get_closest_marker("thinned")) is None:
            continue
        is_first = item.function not in seen
        seen.add(item.function)
        is_quick = any(word in item.callspec.id for word in marker.args) if marker.args else is_first
        if not is_quick:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # All that has been imported stays, so no collection need walk through it.


@pytest.fixture(scope="session")
def public_data():
    """The folder that holds IMDB, TREC and CoNLL-2000."""
    folder = Path(os.environ.get("FNETS_DATA", SHARED / "data"))
    if not folder.is_dir():
        pytest.skip(f"no public data sets in {folder}; FNETS_DATA names another folder")
    return folder


@pytest.fixture
def standard_promotion():
    """For optax's Adam and schedules, which mix integers with floats."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def compilations():
    """A list that grows by one for each compilation."""
    events = []
    forget_compilations()

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
