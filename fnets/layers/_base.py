"""What all layers share: how their parameters start, and how an error names them."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.errors import ScopeParamShapeError

Initializer = Callable[..., jax.Array]
glorot: Initializer = nn.initializers.glorot_uniform()


class Layer(nn.Module):
    """Matrices start uniform in ±sqrt(6 / (rows + columns)) and biases at zero, as in Fluid. All are float32."""

    @property
    def _label(self) -> str:
        return ".".join(self.path) or type(self).__name__

    @property
    def _who(self) -> str:
        return f"{type(self).__name__} '{self._label}'"

    @nn.nowrap
    def _parameter(self, name: str, init: Initializer, *shape: int) -> Any:
        try:
            return self.param(name, init, shape, jnp.float32)
        except ScopeParamShapeError:
            stored = jnp.shape(self.get_variable("params", name))
            raise ValueError(
                f"{self._who}: this input needs '{name}' of shape {list(shape)}, but the parameters hold "
                f"{list(stored)}. Give it input as wide as at init, or run init again."
            ) from None

    @nn.nowrap
    def _matrix(self, name: str, rows: int, columns: int) -> Any:
        return self._parameter(name, glorot, rows, columns)

    @nn.nowrap
    def _zeros(self, name: str, *shape: int) -> Any:
        return self._parameter(name, nn.initializers.zeros, *shape)

    @nn.nowrap
    def _dropout_key(self) -> jax.Array:
        if not self.has_rng("dropout") and not self.is_initializing():
            raise ValueError(f"{self._who}: train=True needs a random key. Pass rngs={{'dropout': key}} to apply.")
        return self.make_rng("dropout")
