"""The parts of `fnets.concurrency`."""
