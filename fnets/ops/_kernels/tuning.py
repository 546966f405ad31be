"""Every constant that depends on the platform. None of them changes a result beyond rounding."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp

from fnets._core import Size, is_static

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Tuning:
    is_cpu: bool
    pool_block: int  # Tokens that a max pool reduces in one fused expression; a sum takes twice as many.
    sparse_from: float  # Rows for each sequence from which a max pool's gradient skips a convolution's products.
    lanes: tuple[int, ...]  # Sequences that a recurrence advances in one step, narrowing as they run out.
    chunk: int  # Steps of a recurrence whose weight gradients make one matrix product.
    tiles: tuple[int, int, int]  # Queries, and keys, in a step of attention: for short, any and long sequences.
    few_tokens: int  # Up to so many go through attention, or a transformer block, in one step.
    short_sequences: int  # Tokens in the average sequence below which they count as short.
    pair_tiles: tuple[int, int]  # Tokens on each side of a tile of `pair_reduce`: for short, and for other sequences.
    pair_entries: int  # Numbers in the widest value that one step of `pair_reduce` computes.
    scan_entries: int  # Numbers that one step of `linear_scan` advances, if its rows are narrower.
    span_tile: int  # Keys that each query of a decoder's step meets at once.
    logit_rows: int  # Tokens whose logits over a large vocabulary exist at once.
    steps_at_once: int  # Of a recurrence's forward loop, between two tests of whether it has ended.
    branches_are_cheap: bool  # On an accelerator, the host waits for each branch, and each test of a loop's end.
    collisions_are_cheap: bool  # On an accelerator, additions to one row of an array wait for each other.
    compilation_cost: float  # The arithmetic that a device does in the time that a large model takes to compile.
    has_cudnn: bool = False  # Whether a program may call cuDNN's fused attention.
    has_few_tokens: bool | None = None  # Whether the batch has `few_tokens`, inside a branch that has settled that.


# A CPU wants work that stays in its cache, and pays little for a trip round a loop. A GPU wants the opposite.
CPU = Tuning(
    is_cpu=True,
    pool_block=8,
    sparse_from=10,
    lanes=(12, 2),
    chunk=16,
    tiles=(32, 64, 128),
    few_tokens=80,
    short_sequences=24,
    pair_tiles=(16, 64),
    pair_entries=2**14,
    scan_entries=256,
    span_tile=8,
    logit_rows=128,
    steps_at_once=1,
    branches_are_cheap=True,
    collisions_are_cheap=True,
    compilation_cost=2e12,
)
ACCELERATOR = Tuning(
    is_cpu=False,
    pool_block=16,
    sparse_from=math.inf,
    lanes=(256,),
    chunk=32,
    tiles=(512, 512, 512),
    few_tokens=1280,
    short_sequences=0,
    pair_tiles=(32, 128),
    pair_entries=2**24,
    scan_entries=2**20,
    span_tile=64,
    logit_rows=2048,
    steps_at_once=32,
    branches_are_cheap=False,
    collisions_are_cheap=False,
    compilation_cost=2e15,
)
GPU = dataclasses.replace(ACCELERATOR, has_cudnn=True)

# A CPU device that gets fewer tokens than this in a step saves less time than the all-reduce costs.
CPU_TOKENS_WORTH_SPLITTING = 1000

_tuning: contextvars.ContextVar[Tuning | None] = contextvars.ContextVar("fnets_tuning", default=None)


def _tuning_of(platform: str, is_stored: bool) -> Tuning:
    if platform == "cpu":
        return CPU
    if platform in ("gpu", "cuda") and not is_stored:
        return GPU
    return ACCELERATOR


def current_tuning() -> Tuning:
    """The tuning of what is being traced."""
    return _tuning.get() or _tuning_of(jax.default_backend(), is_stored=False)


@contextlib.contextmanager
def _using(tuning: Tuning) -> Iterator[None]:
    token = _tuning.set(tuning)
    try:
        yield
    finally:
        _tuning.reset(token)


def tuned_for(platform: str, *, is_stored: bool = False) -> contextlib.AbstractContextManager[None]:
    """Trace for this platform rather than for JAX's default one.

    A program that `is_stored` calls no library, since it may be written without a GPU and run on any.
    """
    return _using(_tuning_of(platform, is_stored))


def by_tokens(tokens: Size, if_few: Callable[[], T], if_many: Callable[[], T]) -> T:
    """The result of `if_few` or `if_many`, which must agree, for a batch with room for so many tokens.

    A stored program holds both functions, and the compiler keeps one for each size. A choice inside either function
    follows the outer choice, so that a stack of blocks is stored in two forms and not in eight.
    """
    tuning = current_tuning()
    has_few = tokens <= tuning.few_tokens if is_static(tokens) else tuning.has_few_tokens
    if has_few is not None:
        return if_few() if has_few else if_many()

    def settled(way: Callable[[], T], has_few: bool) -> Callable[[], T]:
        return _using(dataclasses.replace(tuning, has_few_tokens=has_few))(way)

    return jax.lax.cond(jnp.asarray(tokens) <= tuning.few_tokens, settled(if_few, True), settled(if_many, False))
