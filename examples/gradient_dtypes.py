"""Each gradient has the dtype of its variable, in a tree that mixes them. Integers get none."""

import jax.numpy as jnp
import numpy as np

import fnets
from fnets import Ragged, ops


def main():
    params = {
        "table": jnp.full((10, 4), 0.5, jnp.bfloat16),
        "w": jnp.ones((4, 2), jnp.float32),
        "scale": jnp.ones((), jnp.float16),
        "steps": jnp.zeros((), jnp.int32),
    }
    batch = {"words": Ragged.from_sequences([[1, 2], [], [7]]), "weight": np.float16([1, 2, 3])}

    def loss(params, batch):
        bag = ops.sequence_pool(ops.embedding(batch["words"], params["table"]), "sum")
        return ops.fc(bag, params["w"]).sum(1) * (params["scale"] * batch["weight"]).astype(jnp.float32)

    result = fnets.backward(loss, wrt="weight")(params, batch)
    for name in result:
        print(name, result[name].dtype)


if __name__ == "__main__":
    main()
