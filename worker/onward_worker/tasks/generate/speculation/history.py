"""Each slot's tokens so far, on the host, where drafters read them."""

import mmap

import numpy as np

from onward_protocol.forward import PENDING, ForwardInput, ForwardOutput
from onward_protocol.limits import WorkerInfo
from onward_protocol.sampling import SAMPLE

_TOKEN_BYTES = 4


class History:
    def __init__(self, limits: WorkerInfo) -> None:
        shape = (limits.max_num_seqs, limits.max_model_len + 1)
        self._memory = mmap.mmap(-1, shape[0] * shape[1] * _TOKEN_BYTES, mmap.MAP_PRIVATE)
        self.tokens = np.ndarray(shape, np.int32, self._memory)
        """Past a sequence's newest token lie its drafts."""

    def record(self, batch: ForwardInput, output: ForwardOutput) -> None:
        """Take in a step that ran without drafts."""
        sampling, speculation, attention = batch.sampling, batch.speculation, batch.attention
        assert sampling is not None
        assert speculation is not None
        assert output.tokens is not None
        first = 0
        for index in speculation.admitted.tolist():
            cached = attention.cached_lens[index]
            self.tokens[sampling.slots[index], :cached] = speculation.prefix_ids[first:][:cached]
            first += cached
        known = batch.token_ids != PENDING
        slots = sampling.slots.repeat(attention.query_lens)
        self.tokens[slots[known], batch.positions[known]] = batch.token_ids[known]
        sampled = sampling.targets == SAMPLE
        owners = np.arange(batch.meta.num_sequences).repeat(batch.logit_rows)[sampled]
        lengths = attention.cached_lens + attention.query_lens
        self.tokens[sampling.slots[owners], lengths[owners]] = output.tokens[sampled].clip(0)

    def after_last_repeat(self, slot: int, end: int, length: int) -> int | None:
        """The token that followed the `length` tokens before `end`, when they last occurred."""
        if length >= end:
            return None
        base = slot * self.tokens.strides[0]
        stop = base + end * _TOKEN_BYTES
        phrase = self._memory[stop - length * _TOKEN_BYTES : stop]
        found = self._memory.rfind(phrase, base, stop - _TOKEN_BYTES)
        while found > 0 and found % _TOKEN_BYTES:  # The same bytes, astride other tokens.
            found = self._memory.rfind(phrase, base, found + len(phrase) - 1)
        if found < 0:
            return None
        return int(self.tokens[slot, (found - base) // _TOKEN_BYTES + length])
