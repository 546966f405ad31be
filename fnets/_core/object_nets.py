"""A net of NNX or Equinox, which holds its own parameters, behind the `init` and `apply` of a Linen module."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax

from fnets._core.libraries import hide_static, show_static, with_nnx_attributes
from fnets._core.modules import mode_flags
from fnets._core.trees import named_leaves, structure

_SIZES = ("vocab_size", "classes", "per_token")


def _bases() -> tuple[type, ...]:
    """The module classes of NNX and Equinox, as far as the user has imported these libraries."""
    libraries = [sys.modules.get("flax.nnx"), sys.modules.get("equinox")]
    return tuple(library.Module for library in libraries if library is not None)


def holds_its_parameters(module: Any) -> bool:
    """Whether this is a net of NNX or Equinox."""
    return isinstance(module, _bases())


def _builds_a_net(x: Any) -> bool:
    if isinstance(x, type):
        return issubclass(x, _bases())
    is_function = inspect.isfunction(x) or isinstance(x, functools.partial)
    return is_function and bool({"rngs", "key"} & set(inspect.signature(x).parameters))


def as_net(module: Any) -> Any:
    """An `ObjectNet` for a net of NNX or Equinox, or for a class or a function that builds one. Anything else stays."""
    if holds_its_parameters(module):
        sizes = {name: getattr(module, name, None) for name in _SIZES}
        return ObjectNet(module, **sizes)
    if _builds_a_net(module):
        return ObjectNet(module)
    return module


def _declared(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """The offered arguments that a function names, unless `functools.partial` has given them."""
    given = getattr(function, "keywords", ())
    function = getattr(function, "func", function)
    if isinstance(function, type):  # The metaclass of NNX hides a constructor's arguments.
        function = function.__init__  # type: ignore[misc]
    names = set(inspect.signature(function).parameters) - set(given)
    return {name: value for name, value in offered.items() if name in names}


def _random_arguments(function: Callable[..., Any], key: jax.Array) -> dict[str, Any]:
    arguments = _declared(function, {"key": key, "rngs": key})
    if "rngs" in arguments:
        arguments["rngs"] = sys.modules["flax.nnx"].Rngs(key)
    return arguments


@dataclasses.dataclass(frozen=True, eq=False)
class ObjectNet:
    """A net of NNX or Equinox with the methods of a Linen module. Its parameters are the net itself, as a pytree.

    Attributes:
        source: the net, or a class or function that builds it. A builder gets whichever it declares of the arguments
            `vocab_size`, `classes`, `per_token`, and `rngs` or `key`.
    """

    source: Any
    vocab_size: Any = None
    classes: int | None = None
    per_token: bool | None = None

    @property
    def is_built(self) -> bool:
        """Whether its sizes are fixed already."""
        return holds_its_parameters(self.source)

    @property
    def follows_vocab_size(self) -> bool:
        return not self.is_built and bool(_declared(self.source, {"vocab_size": None}))

    def clone(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    def init(self, rngs: Mapping[str, jax.Array], *arguments: Any, train: bool = False) -> dict[str, Any]:
        if self.is_built:
            return {"params": hide_static(self.source)}
        sizes = _declared(self.source, {name: getattr(self, name) for name in _SIZES})
        net = self.source(**sizes, **_random_arguments(self.source, rngs["params"]))
        return {"params": hide_static(net)}

    def apply(
        self, variables: Any, *arguments: Any, rngs: Mapping[str, jax.Array] | None = None, train: bool = False
    ) -> Any:
        net = show_static(self._in_own_types(variables["params"]))
        net = with_nnx_attributes(net, deterministic=not train)
        equinox = sys.modules.get("equinox")
        if equinox is not None and isinstance(net, equinox.Module):
            net = equinox.nn.inference_mode(net, not train)
        named = _declared(net.__call__, mode_flags(train))
        if rngs is not None:
            named |= _random_arguments(net.__call__, rngs["dropout"])
        elif _requires_a_key(net):
            named |= _random_arguments(net.__call__, jax.random.key(0))
        return net(*arguments, **named)

    def _in_own_types(self, params: Any) -> Any:
        """An artifact gives the parameters back in dicts."""
        if not isinstance(params, dict):
            return params
        like = jax.eval_shape(lambda: self.init({"params": jax.random.key(0)})["params"])
        stored = named_leaves(params)
        return structure(like).unflatten([stored[name] for name in named_leaves(like)])


def _requires_a_key(net: Any) -> bool:
    parameters = inspect.signature(net.__call__).parameters
    return any(name in parameters and parameters[name].default is inspect.Parameter.empty for name in ("key", "rngs"))


def name_of_net(net: Any) -> str:
    source = net.source if isinstance(net, ObjectNet) else net
    source = getattr(source, "func", source)  # Of functools.partial.
    return getattr(source, "__name__", type(source).__name__)
