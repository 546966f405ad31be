"""Every constant that depends on the platform. None of them changes a result beyond rounding."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator

import jax


@dataclasses.dataclass(frozen=True)
class Tuning:
    pool_block: int  # Tokens that a max pool reduces in one fused expression; a sum takes twice as many.
    sparse_from: float  # Rows for each sequence from which a max pool's gradient skips a convolution's products.
    lanes: tuple[int, ...]  # Sequences that a recurrence advances in one step, narrowing as they run out.
    chunk: int  # Steps of a recurrence whose weight gradients make one matrix product.
    tile: int  # Queries, and keys, that meet in one step of attention.
    short_sequences: int  # Tokens in the average sequence below which attention halves its tile.
    span_tile: int  # Keys that each query of a decoder's step meets at once.


# A CPU wants work that stays in its cache, and pays little for a trip round a loop. A GPU wants the opposite.
CPU = Tuning(pool_block=8, sparse_from=10, lanes=(12, 2), chunk=16, tile=64, short_sequences=24, span_tile=8)
ACCELERATOR = Tuning(
    pool_block=16, sparse_from=math.inf, lanes=(256,), chunk=32, tile=1024, short_sequences=0, span_tile=64
)

# A CPU device that gets fewer tokens than this in a step saves less time than the all-reduce costs.
CPU_TOKENS_WORTH_SPLITTING = 1000

_platform: contextvars.ContextVar[str | None] = contextvars.ContextVar("fnets_platform", default=None)


def on_cpu() -> bool:
    """Whether what is being traced will run on a CPU."""
    return (_platform.get() or jax.default_backend()) == "cpu"


def current_tuning() -> Tuning:
    return CPU if on_cpu() else ACCELERATOR


@contextlib.contextmanager
def tuned_for(platform: str) -> Iterator[None]:
    """Trace for this platform rather than for JAX's default one."""
    token = _platform.set(platform)
    try:
        yield
    finally:
        _platform.reset(token)
