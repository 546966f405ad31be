"""Every case recorded from Fluid 1.8.5, through the public interface. All sizes and settings come from the files."""

import functools
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnets
from fnets import Ragged, layers, metrics, models, ops, optimizers
from tests.conftest import SHARED
from tests.recordings import check_case, checks, compare, operator, ragged, same

FOLDER = Path(os.environ.get("FNETS_REFERENCE", SHARED / "reference" / "fluid"))
ACTIVATIONS = {None: None, "tanh": jnp.tanh, "relu": jax.nn.relu, "sigmoid": jax.nn.sigmoid}

pytestmark = [
    pytest.mark.skipif(
        not FOLDER.is_dir() and "FNETS_REFERENCE" not in os.environ,
        reason=f"no recordings of Fluid in {FOLDER}; FNETS_REFERENCE names another folder",
    ),
]


def run(layer, params, *inputs):
    return layer.apply({"params": params}, *inputs)


@operator("embedding")
def _(v, a):
    a["is_sparse"]  # It changes no result.
    layer = layers.Embedding(*v["w"].shape, padding_idx=a["padding_idx"])
    return run(layer, {"w": v["w"]}, ragged(v, v["ids"][:, 0]))


@operator("fc")
def _(v, a):
    x = v["x"].reshape(*v["x"].shape[: a["num_flatten_dims"]], -1)
    layer = layers.Dense(len(v["b"]), ACTIVATIONS[a["act"]])
    return run(layer, {"w": v["w"], "b": v["b"]}, ragged(v, x) if "offsets" in v else x)


@operator("fc_list")
def _(v, a):
    layer = layers.Dense(len(v["b"]), ACTIVATIONS[a["act"]])
    return run(layer, {name: v[name] for name in ("w", "w2", "b")}, [ragged(v, v["x"]), ragged(v, v["x2"])])


@operator("softmax_cross_entropy")
def _(v, a):
    """On purpose, `cross_entropy` takes logits, where Fluid's took probabilities."""
    labels = v["label"] if a["soft_label"] else v["label"][:, 0]
    return {"out": ops.cross_entropy(v["x"], labels), "prob": jax.nn.softmax(v["x"])}


@operator("layer_norm")
def _(v, a):
    shape = v["x"].shape[a["begin_norm_axis"] :]
    return ops.layer_norm(v["x"], v["scale"].reshape(shape), v["bias"].reshape(shape), epsilon=a["epsilon"])


@operator("attention")
def _(v, a):
    """Fluid's function projected its inputs if it had several heads. Here that is `multi_head_attention`."""
    if a["num_heads"] == 1:
        return ops.scaled_dot_product_attention(v["q"], v["k"], v["v"])
    params = {name: {"w": v[f"w{name[0]}"], "b": v[f"b{name[0]}"]} for name in ("query", "key", "value")}
    return ops.multi_head_attention(v["q"], v["k"], v["v"], params, heads=a["num_heads"])


@operator("sequence_pool")
def _(v, a):
    a.get("ties")  # It describes the data.
    return ops.sequence_pool(ragged(v, v["x"]), a["pool_type"], pad_value=a["pad_value"])


@operator("sequence_softmax")
def _(v, a):
    return ops.sequence_softmax(ragged(v, v["x"]))


@operator("sequence_conv")
def _(v, a):
    layer = layers.Conv(len(v["b"]), a["filter_size"], ACTIVATIONS[a["act"]], padding_start=a["padding_start"])
    return run(layer, {"w": v["w"], "b": v["b"]}, ragged(v, v["x"]))


@checks("sequence_expand")
def _(z, a):
    """On purpose, the result has one more level than Fluid's, which groups the copies of each item."""
    assert a["ref_level"] == 0
    y = ragged(z, z["y"], "y_")
    out = compare(z, lambda v: ops.sequence_expand(ragged(v, v["x"]) if "offsets" in v else v["x"], y))["out"]
    assert out.offsets[0].tolist() == z["y_offsets"].tolist()


@operator("sequence_expand_as")
def _(v, a):
    return ops.sequence_expand_as(v["x"], ragged(v, v["y"], "y_"))


@operator("sequence_concat")
def _(v, a):
    return ops.sequence_concat([ragged(v, v["x"]), ragged(v, v["y"], "y_")])


@operator("sequence_reverse")
def _(v, a):
    return ops.sequence_reverse(ragged(v, v["x"]))


@operator("sequence_slice")
def _(v, a):
    return ops.sequence_slice(ragged(v, v["x"]), v["start"][:, 0], v["length"][:, 0])


@operator("sequence_pad")
def _(v, a):
    x = ragged(v, v["x"])
    return {"out": x.to_padded(a["maxlen"], pad_value=v["pad_value"]), "length": x.lengths}


@operator("sequence_unpad")
def _(v, a):
    return Ragged.from_padded(v["x"], v["length"])


@operator("sequence_erase")
def _(v, a):
    return ops.sequence_erase(ragged(v, v["ids"][:, 0]), a["tokens"])


@operator("sequence_enumerate")
def _(v, a):
    return ops.sequence_enumerate(ragged(v, v["ids"][:, 0]), a["win_size"], pad_value=a["pad_value"])


def lstm_params(w, b):
    """Fluid keeps the peepholes at the end of the bias."""
    size, b = w.shape[0], b.reshape(-1)
    peepholes = {"peepholes": b[4 * size :].reshape(3, size)} if len(b) > 4 * size else {}
    return {"w": w, "b": b[: 4 * size]} | peepholes


def gru_params(w, b):
    """Fluid keeps the gates' matrix and the candidate's one after the other in memory."""
    size, flat = w.shape[0], w.reshape(-1)
    blocks = flat[: 2 * size * size].reshape(size, 2 * size), flat[2 * size * size :].reshape(size, size)
    return {"w": (np if isinstance(w, np.ndarray) else jnp).concatenate(blocks, 1), "b": b.reshape(-1)}


@operator("dynamic_lstm")
def _(v, a):
    params, initial = lstm_params(v["w"], v["b"]), (v.get("h0"), v.get("c0"))
    assert a["use_peepholes"] == ("peepholes" in params)
    (h, c), _ = ops.dynamic_lstm(ragged(v, v["x"]), **params, initial=initial, reverse=a["is_reverse"])
    return {"out": h, "cell": c}


@operator("dynamic_gru")
def _(v, a):
    layer = layers.GRU(len(v["w"]), project=False, reverse=a["is_reverse"], origin_mode=a["origin_mode"])
    return run(layer, gru_params(v["w"], v["b"]), ragged(v, v["x"]), v.get("h0"))


@operator("linear_chain_crf")
def _(v, a):
    emissions, tags = ragged(v, v["emission"]), ragged(v, v["label"][:, 0])
    path = ops.crf_decoding(emissions, v["transition"])
    loss = ops.linear_chain_crf(emissions, tags, v["transition"])
    return {"out": loss, "path": path, "path_matches": path.map(jnp.equal, tags)}


@checks("accuracy")
def _(z, a):
    metric, batch = metrics.Accuracy(a["k"]), (z["prob"], z["label"][:, 0])
    same(metric.update(*batch).read(), z, "out")
    for total, name in zip(np.sum(jax.jit(metric.count)(*batch), 0), ("correct", "total"), strict=True):
        same(total, z, name)


@checks("auc")
def _(z, a):
    overall = metrics.AUC(a["num_thresholds"])
    for step, (probabilities, labels) in enumerate(zip(z["prob"], z["label"], strict=True)):
        latest = metrics.AUC(a["num_thresholds"]).update(probabilities, labels[:, 0])
        same(latest.read(), z, "batch_auc", step, 1e-9)
        same(overall.merge(latest).read(), z, "auc", step, 1e-9)


@checks("chunk_eval")
def _(z, a):
    metric = metrics.ChunkF1(a["num_chunk_types"], a["chunk_scheme"], excluded=a.get("excluded_chunk_types") or ())
    scores = metric.update(ragged(z, z["inference"][:, 0]), ragged(z, z["label"][:, 0])).read()
    for count, name in zip(scores, ("num_infer", "num_label", "num_correct"), strict=True):
        same(count, z, name)
    for name in ("precision", "recall", "f1"):
        same(getattr(scores, name), z, name)


def batches(z, target):
    for step in range(len(z["loss"])):
        yield step, (Ragged.from_offsets(z[f"ids_{step}"][:, 0], z[f"offsets_{step}"]), z[f"{target}_{step}"])


def dense_steps(optimizer):
    @jax.jit
    def step(grads, params, state):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


@fnets.backward
def regression(params, batch):
    pooled = ops.sequence_pool(ops.embedding(batch[0], params["emb"]), "sum")
    return jnp.square(ops.fc(pooled, params["w"], params["b"]) - batch[1])


def fluid_optimizer(a):
    method, rate = a["method"], a["learning_rate"]
    ours = {
        "epsilon": "epsilon",
        "initial_accumulator_value": "initial_accumulator_value",
        "beta1": "b1",
        "beta2": "b2",
    }
    if method == "Momentum":
        return optax.sgd(rate, a["momentum"], a["use_nesterov"])
    make = {"SGD": optax.sgd, "Adagrad": optimizers.adagrad, "Adam": optimizers.adam}[method]
    return make(rate, **{ours[name]: a[name] for name in ours if name in a})


@checks("optimizer")
def _(z, a):
    """With `sparse=True`, `result.apply` leaves absent rows alone. That is Fluid's lazy mode."""
    optimizer = optax.chain(fluid_optimizer(a), optimizers.scale_by_name({"emb": a["emb_lr"]}))
    by_rows = a["is_sparse"] and (a.get("lazy_mode") or a["method"] in ("SGD", "Adagrad"))
    params = {name: z[name] for name in ("emb", "w", "b")}
    state, dense_step = jax.jit(optimizer.init)(params), dense_steps(optimizer)
    for step, batch in batches(z, "target"):
        result = regression(params, batch)
        if by_rows:
            params, state = result.apply(optimizer, params, state, sparse=True)
        else:
            params, state = dense_step(result.grads, params, state)
        same(result.loss, z, "loss", step)
        for name in params:
            same(result[f"{name}@GRAD"], z, f"{name}@GRAD", step)
            same(params[name], z, f"{name}_steps", step)


@checks("parallel_fc")
def _(z, a):
    """On purpose, shards are weighted by their size. Fluid's plain mean of them is wrong when they are uneven."""
    params, layer = {"w": z["w"], "b": z["b"]}, layers.Dense(len(z["b"]))
    shards = np.split(z["x"], z["shard_offsets"][1:-1])

    def loss(params, batch):
        return run(layer, params, batch["x"])

    single, parallel = (
        fnets.backward(loss, wrt="x"),
        fnets.parallel_do(loss, jax.devices("cpu")[: len(shards)], wrt="x"),
    )
    for result in (single(params, {"x": z["x"]}), parallel(params, {"x": z["x"]})):
        same(result.loss, z, "loss")
        for name in ("x@GRAD", "w@GRAD", "b@GRAD"):
            same(result[name], z, name)
    apart = [single(params, {"x": shard}) for shard in shards]
    same([result.loss for result in apart], z, "shard_loss")
    for name in ("w@GRAD", "b@GRAD"):
        same(np.mean([result[name] for result in apart], 0), z, f"parallel_{name}")


def net_params(z, pattern="{}", step=()):
    """The arrays that the pattern names, as the parameters of one of `fnets.models`."""

    def read(name):
        return z[pattern.format(name)][step]

    converters = {"lstm": lstm_params, "gru": gru_params}
    params = {"emb": {"w": read("emb")}}
    for layer in (name.removesuffix("_w") for name in z if name.endswith("_w")):
        params[layer] = converters.get(layer, lambda w, b: {"w": w, "b": b})(read(f"{layer}_w"), read(f"{layer}_b"))
    return params


@checks("net")
def _(z, a):
    params = net_params(z)
    (vocabulary, embedding), (hidden2, classes) = z["emb"].shape, z["fc2_w"].shape
    sizes = {"embedding": embedding, "hidden": len(z["fc1_w"]), "dense": hidden2}
    net = getattr(models, a["kind"].upper())(vocab_size=vocabulary, classes=classes, **sizes)
    optimizer = optax.chain(optimizers.adagrad(a["learning_rate"]), optimizers.scale_by_name({"emb": a["emb_lr"]}))

    @functools.partial(fnets.backward, has_aux=True)
    def gradients(params, batch):
        logits = run(net, params, batch[0])
        return ops.cross_entropy(logits, batch[1][:, 0]), jax.nn.softmax(logits)

    def same_trees(found, expected, table_tolerance):
        for layer in expected:
            tolerance = table_tolerance if layer == "emb" else 1e-5
            close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=tolerance, err_msg=layer)
            jax.tree.map(close, found[layer], expected[layer])

    state = jax.jit(optimizer.init)(params)
    for step, batch in batches(z, "label"):
        result = gradients(params, batch)
        params, state = result.apply(optimizer, params, state)
        same(result.loss, z, "loss", step)
        same(result.aux, z, "prediction", step)
        same(metrics.Accuracy().update(result.aux, batch[1][:, 0]).read(), z, "accuracy", step)
        same_trees(result.grads, net_params(z, "{}@GRAD", step), 1e-5)
    # The GRU's multiplier of 400 magnifies the rounding of tiny gradients.
    same_trees(params, net_params(z, "{}_final"), 1e-3 if a["kind"] == "gru" else 1e-5)


@checks("initializers")
def _(z, a):
    def vectors(width):
        return Ragged.from_sequences([np.zeros((1, width), np.float32)])

    (vocabulary, width), lstm, gru = z["emb_w"].shape, len(z["lstm_w"]), len(z["gru_w"])
    cases = {
        "emb": (layers.Embedding(vocabulary, width), Ragged.from_sequences([[0]])),
        "fc": (layers.Dense(len(z["fc_b"])), vectors(len(z["fc_w"]))),
        "conv": (layers.Conv(len(z["conv_b"]), len(z["conv_w"]) // width), vectors(width)),
        "lstm": (layers.LSTM(lstm, project=False, peepholes=True), vectors(4 * lstm)),
        "gru": (layers.GRU(gru, project=False), vectors(3 * gru)),
        "crf": (layers.CRF(), vectors(z["crf_w"].shape[1])),
        "layer_norm": (layers.LayerNorm(), vectors(len(z["layer_norm_b"]))),
    }

    def draw(key):
        return {name: layer.init(key, x)["params"] for name, (layer, x) in cases.items()}

    drawn = jax.jit(lambda: jax.lax.map(draw, jax.random.split(jax.random.key(0), 200)))()
    for name, declared in a["declared"].items():
        layer, kind = name.rsplit("_", 1)
        own = drawn[layer]
        values = np.hstack([own["b"], own["peepholes"].reshape(200, -1)]) if name == "lstm_b" else None
        values = np.asarray(own["w" if kind == "scale" else kind] if values is None else values)
        assert values[0].squeeze().shape == z[name].squeeze().shape, name
        if declared["op"] == "fill_constant":
            assert (values == declared["value"]).all(), name
        else:
            quantiles = np.quantile(values, np.linspace(0, 1, 5)) / declared["max"]
            np.testing.assert_allclose(quantiles[[0, -1]], [declared["min"] / declared["max"], 1], atol=0.005)
            np.testing.assert_allclose(quantiles[1:-1], [-0.5, 0, 0.5], atol=0.05, err_msg=name)


@pytest.mark.thinned("pool", "expand", "lazy")
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.npz")), ids=lambda path: path.stem)
def test_case(path):
    check_case(path)


def test_no_case_is_missing():
    paths = list(FOLDER.glob("*.npz"))
    assert len(paths) >= 115, f"{FOLDER} holds only {len(paths)} cases"


@pytest.mark.parametrize(
    ("attrs", "arrays", "complaint"),
    [
        ({"op": "sequence_scatter"}, {}, "does not know"),
        ({"op": "sequence_reverse", "axis": 1}, {}, "nothing checked"),
        ({"op": "sequence_reverse"}, {"extra": [1.0]}, "nothing checked"),
    ],
)
def test_an_unknown_operator_setting_or_result_fails(tmp_path, attrs, arrays, complaint):
    np.savez(tmp_path / "case.npz", attrs=json.dumps(attrs), x=[1, 2], offsets=[0, 2], out=[2, 1], **arrays)
    with pytest.raises(AssertionError, match=complaint):
        check_case(tmp_path / "case.npz")
