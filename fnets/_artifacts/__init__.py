"""The parts of `fnets.export`."""
