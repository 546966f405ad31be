"""Models over variable-length sequences in JAX, with no padding and no masks."""
