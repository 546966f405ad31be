"""Every test runs on four CPU devices, with no implicit change of rank or dtype."""

import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def public_data():
    """The folder that holds IMDB, TREC and CoNLL-2000."""
    folder = Path(os.environ.get("FNETS_DATA", SHARED / "data"))
    if not folder.is_dir():
        pytest.skip(f"no public data sets in {folder}; FNETS_DATA names another folder")
    return folder
