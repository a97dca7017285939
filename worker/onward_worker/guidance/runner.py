"""A text runner that steers the logits of sequences with rules, and then samples again.

The model runs first, as it would without rules. So on an accelerator its graphs still replay, and
the host works out the masks meanwhile.
"""

import time
from array import array
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward_protocol.arrays import I32
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import PENDING, ForwardInput
from onward_protocol.guidance import Guidance
from onward_protocol.sampling import DEFERRED, SAMPLE
from onward_worker.guidance.grammar import Vocabulary
from onward_worker.guidance.guide import Guide
from onward_worker.kernels import ops
from onward_worker.kernels.collectives import Group
from onward_worker.kernels.operands import SamplingRows
from onward_worker.runner import trials
from onward_worker.runner.base import Launched
from onward_worker.runner.step import StepResult
from onward_worker.runner.text import TextRunner

_PATIENCE_SECONDS = 0.003
"""How long a step waits for slow grammars, in all, before it defers their rows."""
_LONE_PATIENCE_SECONDS = 0.05


@dataclass
class _Steering:
    targets: I32
    masked_rows: list[int] = field(default_factory=list)
    masks: list[I32] = field(default_factory=list)
    changed_rows: "array[int]" = field(default_factory=lambda: array("i"))
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    scales: "array[float]" = field(default_factory=lambda: array("f"))
    shifts: "array[float]" = field(default_factory=lambda: array("f"))
    sources: list[tuple[Guide, int]] = field(default_factory=list)
    """Of each mask: the guide, and its length then."""

    def add(self, row: int, guide: Guide, deadline: float) -> None:
        penalties = guide.penalties
        self.changed_rows += array("i", [row]) * len(penalties.tokens)
        self.tokens += penalties.tokens
        self.scales += penalties.scales
        self.shifts += penalties.shifts
        if guide.grammar is None:
            return
        if isinstance(mask := guide.mask(deadline), int):
            self.targets[row] = mask  # A row's target comes back as its token.
        else:
            self.masked_rows.append(row)
            self.masks.append(mask)
            self.sources.append((guide, guide.length))

    def agree(self, ranks: Group) -> None:
        """A row that one rank defers, all must."""
        self.targets = ranks.least(self.targets)
        for index in np.flatnonzero(self.targets[self.masked_rows] == DEFERRED):
            guide, length = self.sources[index]
            guide.defer(length)


class GuidedRunner(TextRunner):
    def __init__(self, vocabulary: Vocabulary, *arguments: Any) -> None:
        """The other arguments are `TextRunner`'s."""
        super().__init__(*arguments)
        self._vocabulary = vocabulary
        self._guides: dict[int, Guide] = {}
        """By slot."""
        self._unread: tuple[Launched, list[tuple[Guide, int]]] | None = None
        self._warm_up()

    def launch(self, batch: ForwardInput) -> Launched:
        if batch.guidance is None:
            return super().launch(batch)
        assert batch.sampling is not None
        guides = self._find_guides(batch, batch.guidance, batch.sampling.slots)
        result = self.execute(batch)
        self._read_samples()
        started = time.perf_counter()
        steering, last_rows = self._steer(batch, batch.sampling.targets, guides)
        steering.agree(self.ranks)
        keep_raw = bool(np.count_nonzero(batch.sampling.num_logprobs >= 0))
        launched = self.report(batch, self._sample_again(batch, result, steering, keep_raw))
        self._unread = launched, last_rows
        if not self.overlaps:
            self._read_samples()  # The next step overwrites them.
        return launched._replace(guide_seconds=time.perf_counter() - started)

    def _find_guides(self, batch: ForwardInput, group: Guidance, slots: I32) -> dict[int, Guide]:
        """By sequence."""
        for start in group.starts:
            slot = slots.item(start.sequence)
            if (former := self._guides.get(slot)) and former.grammar:
                former.grammar.close()
            self._guides[slot] = Guide(start, self._vocabulary)
        guides = {}
        for index in group.sequences.tolist():
            guide = self._guides.get(slots.item(index))
            if guide is None or guide.length < batch.attention.cached_lens.item(index):
                raise ProtocolError(f"guidance has not seen all of sequence {index}")
            guides[index] = guide
        return guides

    def _steer(
        self, batch: ForwardInput, targets: I32, guides: dict[int, Guide]
    ) -> tuple[_Steering, list[tuple[Guide, int]]]:
        """Also returns the row of each guide's last sample."""
        alone = batch.meta.num_sequences == 1
        deadline = time.monotonic() + (_LONE_PATIENCE_SECONDS if alone else _PATIENCE_SECONDS)
        steering, last_rows, attention = _Steering(targets.copy()), [], batch.attention
        token_ids, wanted = batch.token_ids.tolist(), targets.tolist()
        token_ends, row_ends = attention.query_lens.cumsum(), batch.logit_rows.cumsum()
        for index, guide in guides.items():
            position, end = attention.cached_lens.item(index), token_ends.item(index)
            tokens = token_ids[end - attention.query_lens.item(index) : end]
            if tokens[0] == PENDING:
                tokens[0] = max(guide.sampled, 0)
            row_end = row_ends.item(index)
            rows = range(row_end - batch.logit_rows.item(index), row_end)
            sampled = [row for row in rows if wanted[row] == SAMPLE]
            before = len(tokens) - len(sampled)
            guide.follow(position, tokens[:before])
            for row, token in zip(sampled, tokens[before:], strict=True):
                guide.follow(guide.length, [token])
                steering.add(row, guide, deadline)
            last_rows += [(guide, row) for row in sampled[-1:]]
        return steering, last_rows

    def _sample_again(
        self, batch: ForwardInput, result: StepResult, steering: _Steering, keep_raw: bool
    ) -> StepResult:
        count, upload = len(steering.targets), self.buffer.upload
        if not count:
            return result
        raw, tensors = result.logits[:count], self.buffer.live(batch)
        logits = raw.to(torch.float32, copy=keep_raw)
        if steering.tokens:
            changes = (steering.changed_rows, steering.tokens, steering.scales, steering.shifts)
            _change(logits, *(upload(np.asarray(values)) for values in changes))
        if steering.masks:
            masked_rows = np.array(steering.masked_rows, np.int32)
            ops.mask_logits(logits, upload(masked_rows), upload(np.stack(steering.masks)))
        rows = {f.name: getattr(tensors.sampling, f.name)[:count] for f in fields(SamplingRows)}
        sampling = SamplingRows(**rows | {"targets": upload(steering.targets)})
        chosen = self.step.choose(raw, logits, sampling, tensors.sample_cells[:count])
        return chosen._replace(hidden=result.hidden)

    def _read_samples(self) -> None:
        if self._unread is not None:
            (launched, last_rows), self._unread = self._unread, None
            tokens = launched.wait().tokens
            assert tokens is not None
            for guide, row in last_rows:
                guide.sampled = tokens.item(row)

    def _warm_up(self) -> None:
        """Compiles the kernels, and on an accelerator reaches the peak of memory."""
        batch = trials.batch([1], [0], [1], self.limits.block_size)
        if self.overlaps:
            batch = next(trials.warm_up_batches(self.limits))
        rows = list(range(batch.logit_rows.sum()))
        masks = [np.ones(self._vocabulary.words, np.int32)] * len(rows)
        steering = _Steering(np.zeros(len(rows), np.int32), rows, masks)
        self._sample_again(batch, self.execute(batch), steering, keep_raw=True)


def _change(logits: Tensor, rows: Tensor, tokens: Tensor, scales: Tensor, shifts: Tensor) -> None:
    values = logits[rows, tokens]
    logits[rows, tokens] = torch.where(values > 0, values / scales, values * scales) + shifts
