"""Go's routines, channels, `select` and mutex, on the host and inside traced functions.

Where a channel is made decides what it is. One made on the host joins threads, and a jitted function reaches it as
the program runs. One made inside a traced function joins that function's routines while it is traced, and leaves only
the flow of data in the program, which therefore differentiates and exports like any other.
"""

from fnets._concurrency import Channel, ChannelClosed, Group, Mutex, Task, go, select

__all__ = ["Channel", "ChannelClosed", "Group", "Mutex", "Task", "go", "select"]
