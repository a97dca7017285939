"""The one scheduling rule: each step spends its budget on known tokens not yet computed.

Prefill, chunking, decode and resuming after preemption are all that rule, oldest request first.
"""

from collections import OrderedDict, deque
from itertools import accumulate

import numpy as np

from onward_protocol.control import WorkerInfo
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import NOT_FINITE, Acceptance, ForwardInput, ForwardOutput
from onward_protocol.requests import Finish, Progress, RequestFailure, SchedulerStats, Submit
from onward_scheduler.batch import Batch
from onward_scheduler.memory import Memory
from onward_scheduler.sequence import Sequence, check_request

Report = Progress | RequestFailure

_DRAFT_ROWS = 64


class Scheduler:
    """Each batch from `schedule` is owed one call of `complete` or `fail`, in order."""

    def __init__(self, limits: WorkerInfo, *, prefix_caching: bool = True) -> None:
        self.memory = Memory(limits, prefix_caching=prefix_caching)
        self.sequences: dict[int, Sequence] = {}
        self.in_flight: deque[Batch] = deque()
        self._limits, self._prefix_caching = limits, prefix_caching
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        # Oldest first, keyed by `logits_only`: the two kinds never share a batch.
        self._running: dict[bool, list[Sequence]] = {False: [], True: []}
        self._logits_turn = False
        self._steps = self._preemptions = self._queried_tokens = self._hit_tokens = 0
        self._drafts = self._drafted_tokens = self._accepted_tokens = 0

    def submit(self, request: Submit) -> list[Report]:
        try:
            if request.request_id in self.sequences:
                raise ProtocolError(f"request id {request.request_id} was used twice")
            check_request(request, self._limits)
        except ProtocolError as error:
            return [self._reject(request.request_id, str(error))]
        sequence = Sequence(request)
        if sequence.next_row == sequence.end:
            nothing = ForwardOutput(self._steps, tokens=np.empty(0, np.int32))
            return [_progress([sequence.id], [0], bytearray([Finish.LENGTH]), nothing)]
        self.sequences[sequence.id] = self._waiting[sequence.id] = sequence
        return []

    def cancel(self, request_id: int) -> None:
        if sequence := self.sequences.pop(request_id, None):
            sequence.ended = True
            if not self._waiting.pop(request_id, None):
                self._running[sequence.logits_only].remove(sequence)
                self.memory.release(sequence)

    def schedule(self) -> ForwardInput | None:
        """The next batch, or None if nothing can run until a result or a request arrives."""
        for logits_only in (self._logits_turn, not self._logits_turn):
            if not (self._running[logits_only] or self._waiting):
                continue
            batch = Batch(self._limits, logits_only=logits_only)
            self._advance_running(batch)
            self._admit_waiting(batch)
            if batch.sequences:
                step = batch.build(self._steps, self.memory.slots)
                self.memory.close(batch)
                self.in_flight.append(batch)
                self._steps += 1
                self._logits_turn = not logits_only
                return step
        return None

    def complete(self, output: ForwardOutput) -> list[Report]:
        batch = self.in_flight.popleft()
        if output.acceptance is not None and batch.sequences:
            output = self._accept_drafts(batch, output, output.acceptance)
        tokens = [] if output.tokens is None else output.tokens.tolist()
        reports = self._reject_not_finite(batch, tokens) if NOT_FINITE in tokens else []
        finish, row, wanted = bytearray(len(batch.sequences)), -1, False
        for index, sequence in enumerate(batch.sequences):
            rows = batch.row_counts[index]
            row += rows
            if sequence.ended or not rows:
                continue
            wanted = True
            sequence.delivered += rows
            if tokens and (generated := sequence.delivered + 1 - len(sequence.tokens)) > 0:
                sequence.tokens.extend(tokens[row + 1 - generated : row + 1])
                if tokens[row] in sequence.stop_tokens:
                    finish[index] = Finish.STOP
            if finish[index] or sequence.delivered == sequence.end:
                finish[index] = finish[index] or Finish.LENGTH
                self.cancel(sequence.id)
        if wanted:
            ids = [sequence.id for sequence in batch.sequences]
            reports.append(_progress(ids, batch.row_counts, finish, output))
        return reports

    def fail(self, reason: str) -> list[Report]:
        """The oldest batch failed, and its requests with it.

        Other requests may have shared or copied what it should have written. So they start again
        on an empty cache, and the results of later batches in flight are ignored.
        """
        failed = [sequence for sequence in self.in_flight.popleft().sequences if not sequence.ended]
        reports: list[Report] = [self._reject(sequence.id, reason) for sequence in failed]
        for running in self._running.values():
            while running:
                self._preempt(running.pop())
        for batch in self.in_flight:
            for sequence in batch.sequences:
                sequence.next_row = sequence.delivered
            batch.sequences.clear()
        self.memory = Memory(self._limits, prefix_caching=self._prefix_caching)
        return reports

    def stats(self) -> SchedulerStats:
        return SchedulerStats(
            running=len(self.sequences) - len(self._waiting),
            waiting=len(self._waiting),
            cache_usage=self.memory.pool.used / (self._limits.num_blocks - 1),
            steps=self._steps,
            preemptions=self._preemptions,
            prefix_queried_tokens=self._queried_tokens,
            prefix_hit_tokens=self._hit_tokens,
            drafts=self._drafts,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
        )

    def _accept_drafts(
        self, batch: Batch, output: ForwardOutput, acceptance: Acceptance
    ) -> ForwardOutput:
        """Catch up with a step that gave extra rows. Returns it without those after a stop."""
        assert output.tokens is not None
        self._drafts += int(np.count_nonzero(acceptance.drafted))
        self._drafted_tokens += int(acceptance.drafted.sum())
        self._accepted_tokens += int(acceptance.accepted.sum())
        tokens, first = output.tokens.tolist(), 0
        kept: list[int] = []
        for index, accepted in enumerate(acceptance.accepted.tolist()):
            sequence = batch.sequences[index]
            sequence.computed += accepted
            sequence.next_row += accepted
            rows = range(first, first + accepted + 1)
            last = next((row for row in rows if tokens[row] in sequence.stop_tokens), rows[-1])
            kept += range(first, last + 1)
            batch.row_counts[index], first = last + 1 - first, rows.stop
        return output if len(kept) == len(tokens) else output.take(kept)

    def _advance_running(self, batch: Batch) -> None:
        """The budget reaches every one: a sequence was admitted only with what older ones left."""
        running, block_size = self._running[batch.logits_only], self._limits.block_size
        # Room for the drafts of two steps, if there are blocks to spare. A crowd drafts less.
        ahead = 2 * min(self._limits.max_drafts, max(_DRAFT_ROWS // max(len(running), 1), 2))
        for sequence in running:
            if sequence.computed == sequence.end:
                continue
            covered = len(sequence.blocks) * block_size
            if sequence.computed == covered:
                while not self.memory.pool.available:
                    self._preempt(youngest := running.pop())
                    if youngest is sequence:
                        return
                self.memory.grow(sequence)
            elif sequence.computed + 1 < len(sequence.tokens):
                self.memory.note_prefill(sequence)
            elif (
                covered - ahead <= sequence.computed
                and covered < sequence.end
                and self.memory.pool.available > len(running)
            ):
                self.memory.grow(sequence)
            batch.add(sequence)

    def _admit_waiting(self, batch: Batch) -> None:
        while self._waiting and batch.tokens_left and batch.rows_left:
            sequence = next(iter(self._waiting.values()))
            # A preempted sequence has lost its slot, so it must wait to hear its last token.
            if sequence.logits_only != batch.logits_only or sequence.delivered < sequence.next_row:
                return
            # Without a block to spare for each that generates, it would soon be preempted.
            if not self.memory.admit(sequence, batch, spare_blocks=len(self._running[False])):
                return
            del self._waiting[sequence.id]
            self._running[batch.logits_only].append(sequence)
            if self._prefix_caching and not sequence.resumed:
                self._queried_tokens += len(sequence.tokens)
                self._hit_tokens += sequence.computed
            self.memory.note_prefill(sequence)
            batch.admit(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self.memory.release(sequence)
        sequence.resumed = True
        self._waiting[sequence.id] = sequence
        self._waiting.move_to_end(sequence.id, last=False)
        self._preemptions += 1

    def _reject_not_finite(self, batch: Batch, tokens: list[int]) -> list[Report]:
        ends = accumulate(batch.row_counts)
        return [
            self._reject(sequence.id, "the model produced logits that are NaN or infinite")
            for sequence, rows, end in zip(batch.sequences, batch.row_counts, ends, strict=False)
            if not sequence.ended and NOT_FINITE in tokens[end - rows : end]
        ]

    def _reject(self, request_id: int, reason: str) -> RequestFailure:
        self.cancel(request_id)
        return RequestFailure(request_id, reason)


def _progress(
    ids: list[int], rows: list[int], finish: bytearray, output: ForwardOutput
) -> Progress:
    """Leaves out the sequences that have nothing to report."""
    columns = np.array(ids, np.int64), np.array(rows, np.int32), np.frombuffer(finish, np.uint8)
    if 0 in rows:
        keep = (columns[1] > 0) | (columns[2] > 0)
        columns = columns[0][keep], columns[1][keep], columns[2][keep]
    return Progress(*columns, output)
