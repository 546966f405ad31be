"""What the server takes at most, and how it refuses."""

from typing import NamedTuple

# The most examples and tokens in a batch. Models have shapes up to these sizes, which can all be compiled ahead.
BATCH_EXAMPLES = 256
BATCH_TOKENS = 4096
WRITTEN_TOKENS = 16_384  # The most that a client may ask for over an answer's hypotheses, whose keys take memory.


class Limits(NamedTuple):
    """The most `bytes` and `examples` in a request, requests in the `queue`, and `tokens` in an example."""

    bytes: int = 4_000_000
    examples: int = 2048
    queue: int = 256
    tokens: int | None = 4096


class Refusal(Exception):
    """A request that gets this status and this message, in which no value of the request may stand."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
