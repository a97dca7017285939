"""One request's tokens, and how far the worker has got with them."""

from array import array

from onward_protocol.requests import Submit
from onward_scheduler.media import PromptMedia
from onward_scheduler.prefix_cache import CachedBlock, Tokens


class Sequence:
    """The row at position p holds the logits for token p + 1. Every counter is a position."""

    def __init__(self, request: Submit, arrival: int, root: CachedBlock) -> None:
        self.request, self.id, self.tenant = request, request.request_id, request.tenant
        self.rank = (request.priority, arrival)
        self.root = root
        """Of the prefix cache that it may use."""
        self.media = PromptMedia(request) if request.media else None
        self.row_cost = max((part.row_cost for part in request.parts), default=1)
        sampling = request.sampling
        self.logits_only = sampling is None
        self.stop_tokens = frozenset(() if sampling is None else sampling.stop_token_ids)
        self.tokens: Tokens = array("i", request.prompt.tobytes())
        """The prompt, then each generated token once the worker has reported it."""
        self.end = len(self.tokens) + (0 if sampling is None else sampling.max_tokens - 1)
        """The last row is just below this. The last generated token is never computed."""
        self.computed = 0
        """Keys and values below this are written, or will be by a batch in flight."""
        self.published = 0
        """Tokens below this have been offered to the prefix cache."""
        self.next_row = request.first_row
        """Rows below this are unwanted, delivered or in flight."""
        self.delivered = request.first_row
        self.blocks: list[CachedBlock] = []
        self.slot = 0
        """Its own only while it holds blocks."""
        self.save_points: list[int] = []
        """Where its chunks must end, for its recurrent state to be saved."""
        self.deferrals = 0
        """How many times in a row the worker has had no mask for its next row."""
        self.last_retry = 0
        """The step in which it was last tried while stalled."""
        self.resumed = False
        self.ended = False

    @property
    def is_streaming(self) -> bool:
        """Whether it has been read, and has tokens still to come."""
        return len(self.tokens) - 1 <= self.computed and self.delivered < self.end - 1

    @property
    def is_stalled(self) -> bool:
        """Whether it is waiting for its grammar, and not just a little late."""
        return self.deferrals > 1

    @property
    def known(self) -> int:
        """How many of the tokens that it has so far must be computed."""
        return min(len(self.tokens), self.end)

    @property
    def state_id(self) -> int:
        return 1 + self.slot

    def contents(self, start: int, stop: int) -> Tokens:
        """What the prefix cache knows these positions by."""
        tokens = self.tokens[start:stop]
        return tokens if self.media is None else self.media.overlay(tokens, start)
