"""The parts of `fnets.concurrency`, and the prefetcher that the rest of fnets uses."""

from fnets._concurrency.channels import Channel, select
from fnets._concurrency.mutex import Mutex
from fnets._concurrency.prefetch import prefetched
from fnets._concurrency.routines import Group, Routine, go
from fnets._concurrency.waiting import ChannelClosed

__all__ = ["Channel", "ChannelClosed", "Group", "Mutex", "Routine", "go", "prefetched", "select"]
