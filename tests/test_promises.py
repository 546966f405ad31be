"""The three promises for whole nets, on JAX's default platform. `make gpu` runs these on a GPU."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import fnets
from fnets import models, ops
from tests.support import assert_close

pytestmark = [pytest.mark.thinned("ngram"), pytest.mark.newest]

SMALL = {"embedding": 8, "dense": 4}
NETS = {
    "ngram": models.Ngram(),
    "cnn": models.CNN(hidden=8, **SMALL),
    "lstm": models.LSTM(hidden=8, **SMALL),
    "attention": models.Attention(heads=2, head_size=8, **SMALL),
}
DATA = fnets.data.sample("train")[:64]
TEXTS = [*DATA.texts[:5], "", " ".join(DATA.texts[:40])]


@pytest.fixture(scope="module", params=NETS)
def model(request):
    return fnets.fit(NETS[request.param], DATA, epochs=2, devices=1, progress=False)


@pytest.fixture
def tolerance():
    return 1e-4 if jax.default_backend() == "cpu" else 5e-3  # A GPU multiplies float32 with ten bits.


def test_a_result_does_not_depend_on_its_batch_mates(model, tolerance):
    alone = np.concatenate([model.probabilities([text]) for text in TEXTS])
    assert_close(model.probabilities(TEXTS), alone, tolerance)


def test_gradients_depend_neither_on_batch_mates_nor_on_devices(model, tolerance):
    def loss(params, batch):
        return ops.cross_entropy(model.module.apply({"params": params}, batch[0]), batch[1])

    def summed(run, which):
        grads = run(model.params, (model.encode([TEXTS[n] for n in which])[0], np.int32(which) % 2)).grads
        return [np.asarray(x) * len(which) for x in jax.tree.leaves(grads) if x.dtype == np.float32]

    on_one = fnets.backward(loss)
    whole = summed(on_one, range(7))
    assert_close(list(map(np.add, summed(on_one, [0, 5, 6]), summed(on_one, [1, 2, 3, 4]))), whole, tolerance)
    places = jax.devices() if jax.device_count() > 1 else fnets.parallel.get_places(3, platform="cpu")
    assert_close(summed(fnets.parallel_do(loss, places), range(7)), whole, tolerance)


def test_an_artifact_in_a_fresh_process_gives_what_the_model_gave(model, tolerance, tmp_path):
    fnets.save(model, tmp_path / "model.fnets")
    program = "import sys, fnets, numpy; numpy.save('found', fnets.load('model.fnets').probabilities(sys.argv[1:]))"
    subprocess.run([sys.executable, "-c", program, *TEXTS], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "found.npy"), model.probabilities(TEXTS), tolerance)
