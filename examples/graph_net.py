"""A graph net that passes messages along edges, and tells each node how far it is from a marked node.

A graph is a sequence of nodes and a sequence of edges. An edge is `[sender, receiver]`, and both count within their own
graph. The graphs are synthetic, and some have no edge or no node.

    python examples/graph_net.py FOLDER
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax

import fnets
from fnets import Ragged, layers, ops

WIDTH = 16
ROUNDS = 3
FAR = ROUNDS + 1  # The class of all greater distances.


class GraphNet(nn.Module):
    @nn.compact
    def __call__(self, marks, edges):
        senders = edges.map(lambda ends: ends[:, 0])
        receivers = edges.map(lambda ends: ends[:, 1])
        nodes = layers.Embedding(2, WIDTH)(marks)
        for _ in range(ROUNDS):
            ends = [ops.sequence_take(nodes, senders), ops.sequence_take(nodes, receivers)]
            messages = layers.Dense(WIDTH, jax.nn.relu)(ends)
            received = ops.sequence_segment_sum(messages, receivers, nodes)
            nodes = layers.LayerNorm()(nodes + layers.Dense(WIDTH, jax.nn.relu)([nodes, received]))
        return layers.Dense(FAR + 1)(nodes)


def loss(params, batch):
    return ops.cross_entropy(GraphNet().apply(params, batch["marks"], batch["edges"]), batch["distances"])


def predict(params, marks, edges):
    return GraphNet().apply(params, marks, edges).map(lambda logits: logits.argmax(1))


def random_graph(generator):
    size = generator.integers(20)
    senders, receivers = np.nonzero(generator.random((size, size)) < 0.1)
    marks = (generator.random(size) < 0.15).astype(np.int32)
    distances = np.where(marks, 0, FAR)
    for _ in range(ROUNDS):
        np.minimum.at(distances, receivers, distances[senders] + 1)
    return {"marks": marks, "edges": np.stack([senders, receivers], 1), "distances": distances}


def graphs(count, seed):
    generator = np.random.default_rng(seed)
    each = [random_graph(generator) for _ in range(count)]
    return {name: Ragged.from_sequences([graph[name] for graph in each]) for name in each[0]}


def main(folder):
    trainer = fnets.Trainer(loss, optax.adam(1e-2), devices=fnets.parallel.get_places(2))
    train = graphs(2048, seed=0)
    example = {"marks": train["marks"][:2], "edges": train["edges"][:2]}
    state = trainer.init(jax.jit(GraphNet().init)(jax.random.key(0), **example))
    state = trainer.train(state, train, epochs=6, batch_size=32)

    path = Path(folder, "graph_net.fnets")
    fnets.export.save_function(predict, state.params, path, inputs=example)
    test = graphs(200, seed=1)
    found = fnets.export.load_function(path)(marks=test["marks"], edges=test["edges"])
    is_right = np.concatenate(found.to_list()) == np.concatenate(test["distances"].to_list())
    print(f"nodes with the right distance: {is_right.mean():.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
