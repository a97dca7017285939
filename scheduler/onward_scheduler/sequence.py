"""One request's tokens, how far the worker has got with them, and the slot that it runs in."""

from array import array

import numpy as np

from onward_protocol.arrays import I32, ceil_div
from onward_protocol.forward import PADDING_BLOCK
from onward_protocol.limits import WorkerInfo
from onward_protocol.requests import Submit
from onward_protocol.sampling import SETTINGS, Sampling
from onward_scheduler.media import PromptMedia
from onward_scheduler.prefix_cache import CachedBlock, Tokens


class Sequence:
    """The row at position p holds the logits for token p + 1. Every counter is a position."""

    def __init__(self, request: Submit, arrival: int, root: CachedBlock) -> None:
        self.request, self.id, self.tenant = request, request.request_id, request.tenant
        self.order = (request.priority, arrival)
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
        """Whether it has been prefilled, and has tokens still to come."""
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


class SequenceSlots:
    """What each running sequence repeats in every batch, as arrays, so that a step only gathers.

    A sequence's slot is its row here, and in the worker's table of sampled tokens.
    """

    def __init__(self, limits: WorkerInfo) -> None:
        rows, width = limits.max_num_seqs, ceil_div(limits.max_model_len, limits.block_size)
        self.free = list(reversed(range(rows)))
        self.block_tables = np.full((rows, width), PADDING_BLOCK, np.int32)
        self.reach = np.zeros(rows, np.int32)
        self.is_guided = np.zeros(rows, bool)
        self.vacated: list[int] = []
        """Slots whose grammars the worker has yet to be told to free."""
        self._block_size = limits.block_size
        self._settings = {name: np.zeros(rows, dtype) for name, (dtype, *_) in SETTINGS.items()}

    def assign(self, sequence: Sequence) -> None:
        sequence.slot = self.free.pop()
        self.write_blocks(sequence)
        self.is_guided[sequence.slot] = sequence.request.logits_processors is not None
        if (sampling := sequence.request.sampling) is not None:
            for name, column in self._settings.items():
                column[sequence.slot] = getattr(sampling, name)

    def write_blocks(self, sequence: Sequence, first: int = 0) -> None:
        ids = [block.id for block in sequence.blocks[first:]]
        self.block_tables[sequence.slot, first : first + len(ids)] = ids
        self.reach[sequence.slot] = min(len(sequence.blocks) * self._block_size, sequence.end)

    def vacate(self, sequence: Sequence) -> None:
        self.block_tables[sequence.slot, : len(sequence.blocks)] = PADDING_BLOCK
        self.free.append(sequence.slot)
        if (processors := sequence.request.logits_processors) and processors.grammar is not None:
            self.vacated.append(sequence.slot)

    def sampling(self, slots: I32, targets: I32) -> Sampling:
        settings = {name: column.take(slots) for name, column in self._settings.items()}
        return Sampling(targets=targets, slots=slots, **settings)
