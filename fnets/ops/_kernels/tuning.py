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
    tiles: tuple[int, int, int]  # Queries, and keys, in a step of attention: for short, any and long sequences.
    whole_tile: int  # Up to so many tokens attend in one step.
    short_sequences: int  # Tokens in the average sequence below which they count as short.
    span_tile: int  # Keys that each query of a decoder's step meets at once.
    steps_at_once: int  # Of a recurrence's forward loop, between two tests of whether it has ended.
    branches_are_cheap: bool  # On an accelerator, the host waits for each branch, and each test of a loop's end.
    collisions_are_cheap: bool  # On an accelerator, additions to one row of an array wait for each other.
    compilation_cost: float  # The arithmetic that it does in the time that a large model takes to compile.


# A CPU wants work that stays in its cache, and pays little for a trip round a loop. A GPU wants the opposite.
CPU = Tuning(
    pool_block=8,
    sparse_from=10,
    lanes=(12, 2),
    chunk=16,
    tiles=(32, 64, 128),
    whole_tile=80,
    short_sequences=24,
    span_tile=8,
    steps_at_once=1,
    branches_are_cheap=True,
    collisions_are_cheap=True,
    compilation_cost=2e12,
)
ACCELERATOR = Tuning(
    pool_block=16,
    sparse_from=math.inf,
    lanes=(256,),
    chunk=32,
    tiles=(512, 512, 512),
    whole_tile=1280,
    short_sequences=0,
    span_tile=64,
    steps_at_once=32,
    branches_are_cheap=False,
    collisions_are_cheap=False,
    compilation_cost=2e15,
)

# A CPU device that gets fewer tokens than this in a step saves less time than the all-reduce costs.
CPU_TOKENS_WORTH_SPLITTING = 1000

_platform: contextvars.ContextVar[str | None] = contextvars.ContextVar("fnets_platform", default=None)


def on_cpu() -> bool:
    """Whether what is being traced will run on a CPU."""
    return (_platform.get() or jax.default_backend()) == "cpu"


def current_tuning() -> Tuning:
    if on_cpu():
        return CPU
    return ACCELERATOR


@contextlib.contextmanager
def tuned_for(platform: str) -> Iterator[None]:
    """Trace for this platform rather than for JAX's default one."""
    token = _platform.set(platform)
    try:
        yield
    finally:
        _platform.reset(token)
