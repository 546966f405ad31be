"""Named gradients of a loss with one entry for each example, on one device or several."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from fnets import _watch
from fnets._engine._gradients import Objective, differentiate, divide, is_rows, mean_gradients
from fnets._engine._replicas import Replicas
from fnets._engine._sharded import Sharded, check_outputs
from fnets._engine._shards import check_batch, join
from fnets._engine._updates import apply_gradients, sparse_obstacle
from fnets._inputs import describe, is_array, refuse_foreign
from fnets._names import named_leaves, structure, suggest
from fnets._ragged import Ragged, is_ragged
from fnets._shapes import is_float, is_traced


class Gradients:
    """What `backward` and `parallel_do` return. `result["fc1.w@GRAD"]` is one gradient, and iterating gives the names.

    Attributes:
        loss: the mean of the loss's entries.
        aux: with `has_aux`, the function's second result, in input order.
    """

    def __init__(self, loss: jax.Array, aux: Any, params: Any, found: dict[str, Any], inputs: dict[str, Any]) -> None:
        self.loss, self.aux = loss, aux
        self._tree, self._found, self._inputs = structure(params), found, inputs
        self._like = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in named_leaves(params).items()}

    def _gradient(self, name: str) -> jax.Array | None:
        like = self._like[name]
        if name not in self._found:
            return jnp.zeros(like.shape, like.dtype) if is_float(like) else None
        return _make_dense(self._found[name], like.dtype) if is_rows(self._found[name]) else self._found[name]

    @functools.cached_property
    def grads(self) -> Any:
        """A tree like the parameters, with zeros for the frozen ones and None for integers."""
        return self._tree.unflatten(map(self._gradient, self._like))

    def apply(
        self, optimizer: Any, params: Any, state: Any, *, sparse: bool | None = None, donate: bool = False
    ) -> tuple[Any, Any]:
        """One step of an optax optimizer, which returns the new parameters and state.

        Args:
            sparse: update only the rows of an embedding that the batch used. SGD and Adagrad give what dense training
                gives. Momentum, Adam and weight decay become lazy: an unused row stays as it is. By default this
                is done unless the optimizer needs the whole table; True makes that an error.
            donate: reuse the memory of `params` and `state`, which become invalid. It saves copying each table.
        """
        tables = tuple(name for name, d in self._found.items() if is_rows(d) and sparse is not False)
        obstacle = _obstacle(optimizer, self._tree, tuple(self._like.values()), tables) if tables else None
        if sparse and obstacle:
            raise ValueError(f"'{tables[0]}' cannot be updated row by row: {obstacle}. Leave sparse out.")
        found = self._found if tables and not obstacle else {name: self._gradient(name) for name in self._found}
        return _stepper(optimizer, donate)(params, state, found)[:2]

    def __iter__(self) -> Any:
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
                    reason = "is frozen" if is_float(self._like[name]) else f"holds {self._like[name].dtype}"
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
def _stepper(optimizer: Any, donate: bool) -> Any:
    return jax.jit(functools.partial(apply_gradients, optimizer), donate_argnums=(0, 1) if donate else ())


@functools.lru_cache(maxsize=16)
def _obstacle(optimizer: Any, tree: Any, leaves: tuple[Any, ...], tables: tuple[str, ...]) -> str | None:
    return sparse_obstacle(optimizer, tree.unflatten(leaves), tables)


def _refuse_narrowing(x: Any, what: str) -> None:
    if is_float(x) and jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
        raise TypeError(
            f"{what} is {x.dtype}, which JAX would narrow to float32 in silence. Cast it to float32, or first call "
            "jax.config.update('jax_enable_x64', True)."
        )


def check_params(params: Any) -> Any:
    """The parameters, with any Python number as an array."""
    leaves = named_leaves(params)
    for name, leaf in leaves.items():
        refuse_foreign(leaf, f"The parameter '{name}'")
        if isinstance(leaf, int | float):
            leaves[name] = jnp.asarray(leaf)
        elif not is_array(leaf):
            raise TypeError(
                f"The parameter '{name}' is {describe(leaf)}, not an array. Pass (params, batch), in that order."
            )
        _refuse_narrowing(leaves[name], f"The parameter '{name}'")
    return structure(params).unflatten(leaves.values())


def _gradients(objective: Objective, replicas: Replicas, shared: Any, own: Any) -> tuple[Any, Any]:
    (params, key), (batch, examples) = shared, own
    key = None if key is None else replicas.own_key(key)
    sums, inputs, aux, reports = differentiate(objective, params, batch, examples, key)
    sums = replicas.all_reduce(sums)
    leaves = named_leaves(params)
    grads = {name: d if is_rows(d) else d.astype(leaves[name].dtype) for name, d in mean_gradients(sums).items()}

    def mean(d: Any, like: jax.Array) -> Any:
        return Ragged(mean(d.values, like), d.offsets) if is_ragged(d) else divide(d, sums.entries).astype(like.dtype)

    inputs = {name: mean(*pair) for name, pair in inputs.items()}
    outputs = check_outputs(aux, batch, "aux"), check_outputs(inputs, batch, "The value named in wrt,")
    return (divide(sums.loss, sums.entries), grads), replicas.publish((outputs, reports))


def gradient_function(
    loss: Callable[..., Any],
    given: Replicas | None,
    has_aux: bool,
    wrt: str | Iterable[str],
    frozen: str | Iterable[str],
) -> Callable[..., Gradients]:
    if not callable(loss):
        raise TypeError(f"'loss' must be a function of (params, batch), but got {describe(loss)}.")
    objective = Objective(loss, has_aux, *((x,) if isinstance(x, str) else tuple(x) for x in (wrt, frozen)))  # type: ignore[arg-type]

    @functools.cache
    def engine() -> Sharded:
        replicas = given or Replicas(jax.local_devices()[:1])  # Not earlier: it would fix JAX's devices.

        def gradients(shared: Any, own: Any) -> Any:
            return _gradients(objective, replicas, shared, own)

        return Sharded(gradients, replicas)

    def run(params: Any, batch: Any, key: jax.Array | None = None) -> Gradients:
        params, examples, replicas = check_params(params), check_batch(batch), engine().replicas
        for name, member in named_leaves(batch, "batch").items():
            if name in objective.wrt:
                _refuse_narrowing(member, f"The batch member '{name}'")
        if given is None and is_traced(params, batch, key):
            (mean, grads), ((aux, inputs), _) = _gradients(objective, replicas, (params, key), (batch, examples))
            return Gradients(mean, aux, params, grads, inputs)
        shards = engine().split(batch)
        common, own = engine()(replicas.replicate((params, key)), shards)
        outputs, reports = replicas.each(own)
        _watch.raise_reports(reports, shards.examples)
        mean, grads = (
            common if replicas.count == 1 else jax.device_put(replicas.first(common), replicas.places[replicas.mine[0]])
        )
        aux, inputs = join(outputs, shards)
        return Gradients(mean, aux, params, grads, inputs)

    return run


def backward(
    loss: Callable[..., Any],
    *,
    has_aux: bool = False,
    wrt: str | Iterable[str] = (),
    frozen: str | Iterable[str] = (),
) -> Callable[..., Gradients]:
    """Turn `loss(params, batch)` into a compiled function of `(params, batch)` that returns the mean and its gradients.

    A batch is a pytree of arrays and Raggeds that share their first axis. The loss is an array with an entry for each
    example, or a Ragged with one for each token. Called with a third argument, a random key, the function passes it
    on: `loss(params, batch, key)`. A gradient has the dtype of its variable.

    Args:
        has_aux: the function returns `(loss, aux)`, where `aux` is a pytree of values in the forms of a loss.
        wrt: members of the batch, and values marked with `ops.named`, whose gradients are wanted too.
        frozen: parameters that get no gradient, by name (`"fc1.w"`), layer (`"fc1"`) or pattern (`"*.b"`).

    >>> def loss(params, batch):
    ...     return batch["x"] @ params["w"]
    >>> result = backward(loss, wrt="x")({"w": jnp.ones(2)}, {"x": jnp.array([[1.0, 2.0], [3.0, 6.0]])})
    >>> float(result.loss), result["w@GRAD"].tolist(), result["x@GRAD"].tolist()
    (6.0, [2.0, 4.0], [[0.5, 0.5], [0.5, 0.5]])
    """
    return gradient_function(loss, None, has_aux, wrt, frozen)
