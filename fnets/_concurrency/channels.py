"""Channels and `select`, after Go's: a buffer, a queue of senders and a queue of receivers."""

import functools
import operator
import random
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fnets._concurrency.messages import PLAIN_TYPES, MessageType, incoming_type, refuse_tracers, with_dtype
from fnets._concurrency.routines import current_turns
from fnets._concurrency.waiting import (
    HERE,
    LOCK,
    Cancelled,
    ChannelClosed,
    Offer,
    Waitable,
    Waiter,
    atomically,
    check_place,
    check_timeout,
    label,
)

if TYPE_CHECKING:
    from fnets._concurrency.tracing import Turns

Selected = tuple[int, Any, bool]  # The position of a case, the value received, and whether the channel was open.
_NOT_READY = (-1, None, False)
_RANDOM = random.Random()  # Our own, so that select neither follows nor disturbs a seed of the user's.


class Channel(Waitable):
    """A first-in, first-out queue between routines, for arrays, Raggeds, pytrees or any other values.

    It holds up to `capacity` values. With none, the default, a send and a receive wait for each other, and both
    happen or neither does. Values are not copied. If `dtype` or `shape` is given, every array of a value sent must
    have it; None in `shape` is any size, and a Ragged's shape is that of one token. `name` is what errors call it.

    A channel made in a traced function carries tracers, and gradients, between that function's routines. A channel
    made on the host and used in a traced function is used each time the program runs, and the status is an array.

    >>> from fnets.concurrency import go
    >>> channel = Channel()
    >>> task = go(channel.send, 10)
    >>> channel.recv()
    (10, True)
    >>> channel.close()
    >>> channel.recv()
    (None, False)
    """

    def __init__(
        self,
        capacity: int = 0,
        *,
        dtype: Any = None,
        shape: Sequence[int | None] | None = None,
        name: str | None = None,
    ) -> None:
        if not hasattr(capacity, "__index__"):
            raise TypeError(f"capacity is {capacity!r}. Give a whole number; a dtype is given as dtype=.")
        self._capacity = operator.index(capacity)
        if self._capacity < 0:
            raise ValueError(f"capacity is {capacity}. Give 0 for a rendezvous, or the number of values to hold.")
        self._type: MessageType | None = None
        if dtype is not None or shape is not None:
            self._type = MessageType.declare(dtype, shape)
        self._name = label("channel", name)
        self._turns = current_turns()
        self._buffer: deque[Any] = deque()
        self._senders: deque[Offer] = deque()
        self._receivers: deque[Offer] = deque()
        self._closed = False

    def send(self, value: Any, *, timeout: float | None = None) -> None:
        """Wait until a receiver or the buffer has taken `value`.

        Raises ChannelClosed if the channel is closed first, and TimeoutError after `timeout` seconds. In both cases
        nobody gets the value.
        """
        turns = current_turns()
        if turns is not self._turns and self._is_remote(turns):
            _select_in_program([_Case(0, self, True, value)], turns, timeout)
        elif not self._send(value, timeout):
            raise self._send_refused()

    def try_send(self, value: Any, *, timeout: float | None = None) -> Any:
        """Send as `send` does, but return True if `value` was taken and False if the channel is closed.

        To send without waiting, use `select`.
        """
        turns = current_turns()
        if self._is_remote(turns):
            return _select_in_program([_Case(0, self, True, value)], turns, timeout, strict=False)[2]
        return self._send(value, timeout)

    def recv(self, *, timeout: float | None = None, like: Any = None) -> tuple[Any, Any]:
        """Wait for the next value and return `(value, True)`, or `(None, False)` once closed and drained.

        Raises TimeoutError after `timeout` seconds. A traced function that receives from the host must know the type
        beforehand, from the channel's `dtype` and `shape` or from the pytree `like`, and gets zeros once it is closed.
        """
        turns = current_turns()
        if turns is not self._turns and self._is_remote(turns):
            return _select_in_program([_Case(0, self, False, None)], turns, timeout, like=like)[1:]
        if timeout is not None:
            check_timeout(timeout)
        if HERE.routine.stopped_by:
            raise Cancelled
        if turns is None:
            with LOCK:
                outcome = self._take()
                if outcome:
                    return outcome[1], outcome[2]
        return Waiter((Offer("receive from", self, self._receivers),), timeout, turns).wait(self._take)[1:]

    def close(self) -> None:
        """Refuse further sends and wake all who wait. Buffered values stay; a second close raises ChannelClosed."""
        turns = current_turns()
        if self._is_remote(turns):
            from fnets._concurrency.callbacks import call_host

            self._in_program = True
            call_host(lambda _: self._close(), (), None, self._name)
            return
        self._close()
        if turns is not None:
            turns.settle()

    def __iter__(self) -> Iterator[Any]:
        """Receive values until the channel is closed and drained."""
        while True:
            if self._is_remote(current_turns()):
                raise TypeError(
                    f"Cannot iterate over {self._name} in a traced function: the number of values is known only when "
                    "the program runs. Call recv in jax.lax.while_loop or jax.lax.scan."
                )
            value, ok = self.recv()
            if not ok:
                return
            yield value

    def __repr__(self) -> str:
        state = "closed" if self._closed else "open"
        return f"<Channel: {self._name}, {state}, holding {len(self._buffer)} of {self._capacity}>"

    def _is_remote(self, turns: "Turns | None") -> bool:
        """Whether a traced function is using a channel of the host. Any other use away from home is an error."""
        if self._turns is turns:
            return False
        if self._turns is not None:
            check_place(self, turns)
        return True

    def _check(self, value: Any) -> None:
        if self._turns is None and type(value) not in PLAIN_TYPES:
            refuse_tracers(value, self._name)
        if self._type is not None:
            self._type.check(value, self._name)

    def _send(self, value: Any, timeout: float | None) -> bool:
        self._check(value)
        if timeout is not None:
            check_timeout(timeout)
        if HERE.routine.stopped_by:
            raise Cancelled
        if self._turns is None:
            with LOCK:
                outcome = self._give(value)
                if outcome:
                    return outcome[2]
        offer = Offer("send on", self, self._senders, 0, value)
        return Waiter((offer,), timeout, self._turns).wait(functools.partial(self._give, value))[2]

    def _give(self, value: Any, position: int = 0) -> Selected | None:
        """Send, or return None if that has to wait. The caller holds LOCK."""
        if self._closed:
            return position, None, False
        if self._receivers:
            offer = self._receivers[0]
            offer.waiter.wake((offer.index, value, True))
        elif len(self._buffer) < self._capacity:
            self._buffer.append(value)
        else:
            return None
        return position, None, True

    def _take(self, position: int = 0) -> Selected | None:
        """Receive, or return None if that has to wait. The caller holds LOCK."""
        if self._senders:
            offer = self._senders[0]
            try:
                offer.waiter.wake((offer.index, None, True))
            finally:
                if offer.waiter.outcome:  # Even after Ctrl-C, the value is taken exactly if its sender is told so.
                    self._buffer.append(offer.value)
        if self._buffer:
            return position, self._buffer.popleft(), True
        if not self._closed:
            return None
        return position, None, False

    def _close(self) -> None:
        with LOCK:
            if self._closed:
                raise ChannelClosed(f"Cannot close {self._name} again. Let one routine close it, after the last send.")
            atomically(self._close_and_wake)

    def _close_and_wake(self) -> None:
        self._closed = True
        for queue in (self._receivers, self._senders):
            while queue:
                queue[0].waiter.wake((queue[0].index, None, False))

    def _send_refused(self) -> ChannelClosed:
        return ChannelClosed(
            f"Cannot send on {self._name}: it is closed. Close it after the last send, or call try_send for a status."
        )


class _Case(NamedTuple):
    position: int
    channel: Channel
    sends: bool
    value: Any


def select(
    *cases: Channel | tuple[Channel, Any] | None,
    default: bool = False,
    timeout: float | None = None,
    like: Any = None,
) -> tuple[Any, Any, Any]:
    """Wait until any of the cases can proceed, perform that case alone, and return `(index, value, ok)`.

    A case is a channel to receive from, a pair `(channel, value)` to send, or None, which is never ready. Among ready
    cases each is equally likely. `value` and `ok` are as from `recv`; after a send they are None and True, and a send
    on a closed channel raises ChannelClosed. With `default=True`, it returns `(-1, None, False)` rather than wait.
    After `timeout` seconds it raises TimeoutError. `like` is as for `recv`.

    >>> inbox, outbox = Channel(), Channel(capacity=1)
    >>> select(inbox, (outbox, "hello"))
    (1, None, True)
    >>> select(inbox, (outbox, "again"), default=True)
    (-1, None, False)
    """
    check_timeout(timeout)
    if default and timeout is not None:
        raise ValueError("select got default=True, which never waits, and a timeout. Give one of them.")
    parsed = [_parse(position, case) for position, case in enumerate(cases) if case is not None]
    if not parsed and not default and timeout is None:
        raise ValueError("select has no channel, and would wait for ever. Give it a case, a default or a timeout.")
    turns = current_turns()
    remote = {case.channel._is_remote(turns) for case in parsed}
    if remote == {True}:
        return _select_in_program(parsed, turns, timeout, default=default, like=like)
    if True in remote:
        raise RuntimeError(
            "Cannot select among channels of the host and of a traced function at once: the former are ready or not "
            "when the program runs, the latter when it is traced. Use one select for each kind."
        )
    for case in parsed:
        if case.sends:
            case.channel._check(case.value)
    return _select(parsed, turns, timeout, default=default, strict=True)


def _parse(position: int, case: Any) -> _Case:
    if isinstance(case, Channel):
        return _Case(position, case, False, None)
    if isinstance(case, tuple) and len(case) == 2 and isinstance(case[0], Channel):
        return _Case(position, case[0], True, case[1])
    raise TypeError(
        f"Case {position} of select is a {type(case).__name__}. Give each case as an argument of its own: a channel "
        "to receive from, a pair (channel, value) to send, or None."
    )


def _select(
    cases: list[_Case], turns: "Turns | None", timeout: float | None, *, default: bool, strict: bool
) -> Selected:
    if HERE.routine.stopped_by:
        raise Cancelled
    generator = _RANDOM if turns is None else turns.random
    shuffled = generator.sample(cases, len(cases))
    offers = []
    for position, channel, sends, value in cases:
        if sends:
            offers.append(Offer("send on", channel, channel._senders, position, value))
        else:
            offers.append(Offer("receive from", channel, channel._receivers, position))
    if default:
        timeout = 0
    # In a trace, a default gives up the turn first: a loop that polls would otherwise never see a change.
    otherwise = _NOT_READY if default and turns is None else None
    try:
        outcome = Waiter(offers, timeout, turns).wait(lambda: _first_ready(shuffled) or otherwise)
    except TimeoutError:
        if default:
            return _NOT_READY
        raise
    if strict and not outcome[2]:
        for case in cases:
            if case.position == outcome[0] and case.sends:
                raise case.channel._send_refused()
    return outcome


def _first_ready(cases: list[_Case]) -> Selected | None:
    for position, channel, sends, value in cases:
        outcome = channel._give(value, position) if sends else channel._take(position)
        if outcome:
            return outcome
    return None


def _select_in_program(
    cases: list[_Case],
    turns: "Turns | None",
    timeout: float | None,
    *,
    default: bool = False,
    strict: bool = True,
    like: Any = None,
) -> tuple[Any, Any, Any]:
    """Make a select among channels of the host a step of the program being traced."""
    from fnets._concurrency.callbacks import refuse_self_rendezvous, select_on_host

    assert turns is not None
    check_timeout(timeout)
    for _, channel, sends, value in cases:
        if sends and channel._type is not None:
            channel._type.check(value, channel._name)
        if channel._capacity == 0:
            refuse_self_rendezvous(turns, channel, channel._name, sends)
        channel._in_program = True
    sources = [(case.channel._name, case.channel._type) for case in cases if not case.sends]
    received_from = {case.position: case.channel._name for case in cases if not case.sends}
    messages = [with_dtype(case.value, case.channel._type, case.channel._name) for case in cases]
    blanks = [case._replace(value=None) for case in cases]  # The program outlives the trace, and must keep no tracer.

    def perform(values: list[Any]) -> Selected:
        filled = [case._replace(value=value) for case, value in zip(blanks, values, strict=True)]
        index, value, ok = _select(filled, None, timeout, default=default, strict=strict)
        if ok and value is None and index in received_from:
            raise TypeError(
                f"A program received None from {received_from[index]}, but takes only arrays. "
                "Send arrays, or close the channel to mark the end."
            )
        return index, value, ok

    names = " or ".join(case.channel._name for case in cases)
    return select_on_host(perform, messages, incoming_type(sources, like), names)
