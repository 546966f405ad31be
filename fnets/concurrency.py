"""Go's routines, channels, `select` and mutex, on the host and inside traced functions.

Where a channel is made decides what it is. One made on the host joins threads, and a jitted function reaches it as
the program runs. One made inside a traced function joins that function's routines while it is traced, and leaves only
the flow of data in the program, which therefore differentiates and exports like any other.

A routine starts with its caller's context variables, and with what JAX's `with` blocks set for one thread: the device,
the mesh, precision, promotion, random keys, logging, `disable_jit`, `debug_nans` and `debug_infs`.
A call that times out has sent or received nothing.

Failures:
    - If a routine of a group raises, or the group's block does, the others unwind at their present or next send,
      receive or wait. The group raises that exception, with any later ones as its notes.
    - The exception of a routine that nobody joins is printed when its `Routine` is dropped, or at exit.
    - A ring of locks and joins raises `RuntimeError`, and so does a group while every thread waits with no timeout.
    - At Ctrl-C and at exit, routines are cancelled, and have a second to unwind.

Ctrl-C may come at any moment of a call, and leaves channels and mutexes usable. After it:
    - A value being sent was delivered once, or not at all. One being received may be lost.
    - A channel being closed is still open, or it is closed and all its waiters are awake.
    - The caller of `lock` or `with mutex:` does not hold the mutex. `unlock` has released it, unless the interrupt came
      before its first line. `with mutex:` has no such gap, but `ExitStack` has.
    - A routine being started never runs, or is cancelled.
    - A second interrupt, in the microseconds in which the first is cleaned up, is not covered.

With a traced function's own channels:
    - Its routines take turns, in the same order at every trace, and give up a turn only in this module's calls. Those
      that still wait when the function returns are cancelled.
    - Mutexes and groups must be made inside the function too.
    - A timeout takes no real time. It expires when no routine can run, the earliest first.
    - Axis names do not reach a routine, so call `psum` in the function itself. `shard_map` needs `check_vma=False`.

With the host's channels in a program:
    - Statuses and the index of `select` are arrays. A closed channel gives zeros, and the host receives NumPy arrays.
    - None is an error, and so are numbers that would lose their digits in the program's 32 bits.
    - An exception arrives as JAX's runtime error, with the original text. `try_send` gives a status instead.
    - A loop may take gradients in its body. A `scan` that uses them can itself be differentiated on jax 0.12. On
      jax 0.10, which would drop or hoist the calls, that is refused, as it is for a `while_loop` on both.
    - A program whose inputs are not ready runs on a thread of JAX's. A cancelled group can wake it only when all other
      threads are waiting; closing the channel always does.
    - On jax 0.10, at most 32 programs can wait at once, and two can starve a sender that needs JAX, unless
      `jax_cpu_enable_async_dispatch` is off.
"""

from fnets._concurrency import Channel, ChannelClosed, Group, Mutex, Routine, go, select

__all__ = ["Channel", "ChannelClosed", "Group", "Mutex", "Routine", "go", "select"]
