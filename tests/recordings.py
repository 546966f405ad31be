"""Comparing with a recording of Fluid: `z` holds its arrays, and `a` its settings. Nothing in it may go unread."""

import json

import jax
import numpy as np

from fnets import Ragged

CHECKS = {}


class Noting(dict):
    """A dict that knows which of its entries nobody has read."""

    def __init__(self, entries):
        super().__init__(entries)
        self.unread = set(self)

    def __getitem__(self, name):
        self.unread.discard(name)
        return super().__getitem__(name)

    def get(self, name, default=None):
        return self[name] if name in self else default  # noqa: SIM401


def checks(*names):
    return lambda function: CHECKS.update(dict.fromkeys(names, function))


def same(found, z, name, step=(), tolerance=1e-5):
    expected, found = z[name][step], np.asarray(found)
    assert np.squeeze(found).shape == np.squeeze(expected).shape, name
    np.testing.assert_allclose(found.reshape(expected.shape), expected, rtol=tolerance, atol=tolerance, err_msg=name)


def ragged(z, values, prefix=""):
    return Ragged.from_offsets(values, *(z[prefix + name] for name in ("offsets", "offsets1") if prefix + name in z))


def tokens(x):
    return np.asarray(x.values)[: int(x.offsets[-1][-1])] if isinstance(x, Ragged) else x


def compare(z, function):
    """Check `function(arrays)`, which gives `out` or a dict of results, and every recorded gradient."""
    variables = {name.removesuffix("@GRAD"): z[name.removesuffix("@GRAD")] for name in z if name.endswith("@GRAD")}

    def weighted(variables):
        arrays = Noting(dict(z) | variables)
        results = function(arrays)
        results = results if isinstance(results, dict) else {"out": results}
        z.unread &= arrays.unread
        if not variables:
            return 0.0, results
        out = results["out"]
        out = out.values[: len(z["out"])] if isinstance(out, Ragged) else out
        return (out * z["out_cot"].reshape(out.shape)).sum(), results

    grads, results = jax.jit(jax.grad(weighted, has_aux=True))(variables)
    for name, result in results.items():
        same(tokens(result), z, name)
    for name, gradient in grads.items():
        same(gradient, z, f"{name}@GRAD")
    if "out_offsets" in z:
        innermost, expected = np.asarray(results["out"].offsets[-1]), z["out_offsets"]
        assert innermost[: len(expected)].tolist() == expected.tolist()
        assert (innermost[len(expected) :] == expected[-1]).all()
    return results


def operator(*names):
    """Register `function(arrays, attrs)` as all that a case needs."""
    return lambda function: checks(*names)(lambda z, a: compare(z, lambda v: function(v, a)))


def check_case(path):
    with np.load(path, allow_pickle=False) as file:
        z = Noting({name: file[name] for name in file.files})
    attrs = Noting(json.loads(str(z["attrs"])))
    assert attrs["op"] in CHECKS, f"{path.name} records '{attrs['op']}', which this test does not know"
    CHECKS[attrs["op"]](z, attrs)
    assert not z.unread | attrs.unread, f"{path.name} holds {sorted(z.unread | attrs.unread)}, which nothing checked"
