"""Named gradients of a loss with one entry for each example, on one device or several.

`parallel_do` splits a batch by work, runs each shard on a device under `pmap`, and all-reduces the gradients. N devices
give what one device gives, for any batch size, and no result has a device axis.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import Jaxpr, Ragged, is_float, is_traced, named_leaves, structure, when_traced
from fnets._engine import (
    Differentiated,
    Independence,
    LearnedBuckets,
    Objective,
    Replicas,
    Runner,
    Shard,
    ShardResult,
    Sums,
    WholeBatch,
    apply_gradients,
    check_params,
    count_examples,
    dense_gradients,
    differentiate,
    divide,
    explaining_failures,
    for_each_example,
    get_places,
    is_rows,
    join,
    keep_memory,
    mean_gradients,
    on_host,
    refuse_narrowing,
    trace_loss,
    updates_rows,
    whole_batch,
)
from fnets.runtime import as_names, is_ragged, suggest

__all__ = [
    "Gradients",
    "WholeBatch",
    "backward",
    "get_places",
    "keep_memory",
    "parallel_apply",
    "parallel_do",
    "whole_batch",
]


class Gradients:
    """The mean loss and its named gradients, as the functions of `backward` and `parallel_do` return them.

    `result["fc1.w@GRAD"]` is one gradient, and iterating gives the names.

    Attributes:
        loss: the mean of the loss's entries.
        aux: with `has_aux`, the function's second result, in input order.
    """

    def __init__(self, params: Any, common: Any, aux: Any, inputs: dict[str, Any], replicas: Replicas | None) -> None:
        """`common` is the mean loss and its gradients, on each of the `replicas`; under a trace there are none."""
        self._tree = structure(params)
        self._common = common
        self._inputs = inputs
        self._replicas = replicas
        self.aux = aux
        if replicas is not None:
            common = replicas.first(common)
        self.loss, self._found = common
        self._like = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in named_leaves(params).items()}

    def _gradient(self, name: str) -> jax.Array | None:
        like = self._like[name]
        if name not in self._found:
            if is_float(like):
                return jnp.zeros(like.shape, like.dtype)
            return None
        if is_rows(self._found[name]):
            return _make_dense(self._found[name], like.dtype)
        return self._found[name]

    @functools.cached_property
    def grads(self) -> Any:
        """The gradients as a tree like the parameters, with zeros for frozen parameters and None for integers."""
        return self._tree.unflatten(map(self._gradient, self._like))

    def apply(
        self, optimizer: Any, params: Any, state: Any, *, sparse: bool | None = None, donate: bool = False
    ) -> tuple[Any, Any]:
        """Take one step of an optax optimizer, and return the new parameters and the optimizer's new state.

        Args:
            sparse: update only the rows of an embedding that the batch used, which is faster. The optimizer then sees
                those rows alone, and an unused row gets no momentum, decay or noise. By default this is done only
                with the optimizers of `fnets.optimizers`; any other gives what it gives in Optax.
            donate: reuse the memory of `params` and `state`, which become invalid. It saves copying each table.
        """
        tables = tuple(name for name, d in self._found.items() if is_rows(d))
        by_rows = _updates_rows(optimizer, self._tree, tuple(self._like.values()), tables, sparse)
        step = _stepper(optimizer, by_rows, donate)
        replicas = self._replicas
        if replicas is None or replicas.count == 1 or is_traced(params, state):
            return step(params, state, self.loss, self._found)
        # Each device takes the step on its own copy, which the next call finds there.
        return replicas.hand_out(step(*replicas.replicate((params, state)), *self._common))

    def __iter__(self) -> Iterator[str]:
        names = (*(name for name in self._like if name in self._found), *self._inputs)
        return (f"{name.removeprefix('params.')}@GRAD" for name in names)

    def __getitem__(self, key: str) -> Any:
        if isinstance(key, str) and key.endswith("@GRAD"):
            variable = key.removesuffix("@GRAD")
            if variable in self._inputs:
                return self._inputs[variable]
            for name in (variable, f"params.{variable}"):
                if name in self._found:
                    return self._gradient(name)
                if name in self._like:
                    if is_float(self._like[name]):
                        reason = "is frozen"
                    else:
                        reason = f"holds {self._like[name].dtype}"
                    raise KeyError(f"'{variable}' {reason}, so it has no gradient.")
        if f"{key}@GRAD".removeprefix("params.") in self:
            raise KeyError(f"A gradient's name ends in @GRAD. Did you mean '{key}@GRAD'?")
        raise KeyError(f"There is no gradient {key!r}; those of inputs come with wrt=. {suggest(str(key), self)}")

    def __repr__(self) -> str:
        return f"Gradients(loss={self.loss}, names={list(self)})"


@functools.partial(jax.jit, static_argnums=1)
def _make_dense(gradient: Any, dtype: Any) -> jax.Array:
    return gradient.dense().astype(dtype)


@functools.lru_cache(maxsize=16)
def _stepper(optimizer: Any, sparse: bool, donate: bool) -> Callable[..., tuple[Any, Any]]:
    def step(params: Any, state: Any, loss: jax.Array, grads: dict[str, Any]) -> tuple[Any, Any]:
        if not sparse:
            grads = dense_gradients(grads)
        params, state, _ = apply_gradients(optimizer, params, state, grads, loss)
        return params, state

    return jax.jit(step, donate_argnums=(0, 1) if donate else ())


@functools.lru_cache(maxsize=16)
def _updates_rows(
    optimizer: Any, tree: Any, leaves: tuple[Any, ...], tables: tuple[str, ...], sparse: bool | None
) -> bool:
    return updates_rows(optimizer, tree.unflatten(leaves), tables, sparse)


class _OnBatches:
    """Runs whole batches in learned shapes, and tries early batches for examples that depend on each other.

    Args:
        trace: `trace(shared, batch)` gives the function's jaxpr. With None, nothing is tried.
    """

    def __init__(self, runner: Runner, trace: Callable[[Any, Any], Jaxpr] | None) -> None:
        self.replicas = runner.replicas
        self._runner = runner
        self._trace = trace
        self._buckets = LearnedBuckets(runner.replicas, adds_examples=trace is not None)
        self._independence: Independence | None = None
        self._calls = 0

    def __call__(self, shared: Any, batch: Any) -> tuple[Any, Any]:
        """The common result on the devices, and the outputs on the host."""
        batch = on_host(batch)
        shards = self._buckets.split(batch)
        shared = self.replicas.replicate(shared)
        if self._independence is None and self._trace is not None:
            like = jax.eval_shape(lambda shared: shared, shared)
            self._independence = Independence(functools.partial(when_traced, self._trace, like), batch)
        start = functools.partial(self._runner.start, shared, calls=self._calls + 1)
        with explaining_failures():
            running = start(shards)
            running.raise_failure()
            if self._independence is not None and self._independence.is_due(self._calls, shards):
                self._independence.check(start, shards, running)
            self._calls += 1
            return running.common, join(running.by_shard())


class _GradientFunction:
    def __init__(self, objective: Objective, replicas: Replicas | None, check_independence: bool) -> None:
        self._objective = objective
        self._replicas = replicas
        self._checks_independence = check_independence

    @functools.cached_property
    def _run(self) -> _OnBatches:
        replicas = self._replicas or Replicas(jax.local_devices()[:1])  # Not earlier: it would fix JAX's devices.

        def gradients(shared: Any, shard: Shard) -> ShardResult:
            params, key = shared
            if key is not None and replicas.count > 1:
                key = jax.random.fold_in(key, shard.number)
            found = differentiate(self._objective, params, shard.batch, shard.examples, key)
            return ShardResult(self._sums(found), (found.losses, found.aux, found.inputs), found.checks, found.jaxpr)

        def trace(shared: Any, batch: Any) -> Jaxpr:
            params, key = shared
            return trace_loss(self._objective, params, batch, key).jaxpr.jaxpr

        runner = Runner(gradients, replicas, finish=lambda shared, sums, _: self._means(shared[0], *sums))
        return _OnBatches(runner, trace if self._checks_independence else None)

    @staticmethod
    def _sums(found: Differentiated) -> tuple[Sums, dict[str, jax.Array]]:
        return found.sums, {name: jnp.zeros((), dtype) for name, dtype in found.input_dtypes.items()}

    @staticmethod
    def _means(params: Any, sums: Sums, inputs_like: dict[str, jax.Array]) -> Any:
        """The mean loss and its gradients; and what the inputs' gradients still need: the entries, and their dtypes."""
        leaves = named_leaves(params)
        grads = {name: d if is_rows(d) else d.astype(leaves[name].dtype) for name, d in mean_gradients(sums).items()}
        return (divide(sums.loss, sums.entries), grads), (jnp.maximum(sums.entries, 1), inputs_like)

    def __call__(self, params: Any, batch: Any, key: jax.Array | None = None) -> Gradients:
        params = check_params(params)
        examples = count_examples(batch)
        replicas = None
        for name, member in named_leaves(batch, "batch").items():
            if name in self._objective.wrt:
                refuse_narrowing(member, f"The batch member '{name}'")
        if self._replicas is None and is_traced(params, batch, key):
            found = differentiate(self._objective, params, batch, examples, key)
            common, (entries, like) = self._means(params, *self._sums(found))
            aux = found.aux
            inputs = found.inputs
        else:
            means, (_, aux, inputs) = self._run((params, key), batch)
            common, (entries, like) = means
            replicas = self._run.replicas
            entries = np.asarray(entries)

        def mean(d: Any, dtype: Any) -> Any:
            if is_ragged(d):
                return Ragged(mean(d.values, dtype), d.offsets)
            return (d / entries.astype(d.dtype)).astype(dtype)

        input_grads = {name: mean(d, like[name].dtype) for name, d in inputs.items()}
        return Gradients(params, common, aux, input_grads, replicas)


def backward(
    loss: Callable[..., Any],
    *,
    has_aux: bool = False,
    wrt: str | Iterable[str] = (),
    frozen: str | Iterable[str] = (),
    check_independence: bool = True,
) -> Callable[..., Gradients]:
    """Compile `loss(params, batch)` into a function of `(params, batch)` that returns the mean loss and its gradients.

    A batch is a pytree of arrays and Raggeds that share their first axis. The loss is an array with an entry for each
    example, or a Ragged with one for each token. Called with a third argument, a random key, the function passes it
    on: `loss(params, batch, key)`. A gradient has the dtype of its variable.

    Args:
        has_aux: the function returns `(loss, aux)`, where `aux` is a pytree of values in the forms of a loss.
        wrt: members of the batch, and values marked with `ops.named`, whose gradients are wanted too.
        frozen: parameters that get no gradient, by name (`"fc1.w"`), layer (`"fc1"`) or pattern (`"*.b"`).
        check_independence: refuse a loss in which an example's entry depends on its batch mates.

    >>> def loss(params, batch):
    ...     return batch["x"] @ params["w"]
    >>> result = backward(loss, wrt="x")({"w": jnp.ones(2)}, {"x": jnp.array([[1.0, 2.0], [3.0, 6.0]])})
    >>> float(result.loss), result["w@GRAD"].tolist(), result["x@GRAD"].tolist()
    (6.0, [2.0, 4.0], [[0.5, 0.5], [0.5, 0.5]])
    """
    return _GradientFunction(Objective(loss, has_aux, as_names(wrt), as_names(frozen)), None, check_independence)


def parallel_do(
    loss: Callable[..., Any],
    places: Sequence[Any],
    *,
    has_aux: bool = False,
    wrt: str | Iterable[str] = (),
    frozen: str | Iterable[str] = (),
    check_independence: bool = True,
) -> Callable[..., Gradients]:
    """`fnets.backward` on several devices, with the same arguments and the same result.

    Each device gets about the same number of tokens, and its own random key. An example's loss must not depend on
    its batch mates, except through `whole_batch`. With several processes, each calls the function with the same batch.

    Args:
        places: the result of `get_places`.
    """
    objective = Objective(loss, has_aux, as_names(wrt), as_names(frozen))
    return _GradientFunction(objective, Replicas(places), check_independence)


def parallel_apply(
    function: Callable[[Any, Any], Any], places: Sequence[Any], *, check_independence: bool = True
) -> Callable[[Any, Any], Any]:
    """The forward pass alone: `function(params, batch)`, compiled and split among devices.

    The function returns a pytree of arrays with an entry for each example, and of Raggeds. They come back on the
    host, in input order. `check_independence` is as for `backward`.
    """

    def trace(params: Any, batch: Any) -> Jaxpr:
        return jax.make_jaxpr(lambda: function(params, batch))().jaxpr

    runner = Runner(for_each_example(function), Replicas(places))
    run = _OnBatches(runner, trace if check_independence else None)
    return lambda params, batch: run(params, batch)[1]
