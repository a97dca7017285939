"""The one scheduling rule: each step spends its budget on known tokens not yet computed.

Prefill, chunking, decode and resuming after preemption are all that rule. Sequences that lack one
token go first, and tenants take turns with the rest.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterable

import numpy as np

from onward_protocol.arrays import ceil_div
from onward_protocol.errors import ProtocolError
from onward_protocol.forward import Acceptance, ForwardInput, ForwardOutput
from onward_protocol.limits import WorkerInfo
from onward_protocol.requests import Finish, Progress, RequestFailure, SchedulerStats, Submit
from onward_protocol.sampling import DEAD_END, DEFERRED, NOT_FINITE, NOT_FINITE_REASON
from onward_scheduler.batch import Batch
from onward_scheduler.kv_cache_manager import KVCacheManager
from onward_scheduler.queues import TenantQueues
from onward_scheduler.sequence import Sequence

Report = Progress | RequestFailure

_DRAFT_ROWS = 64
_MIN_RETRIES = 4
"""Of one tenant's stalled sequences, in each step."""
_MAX_REFUSALS = 8
"""In one step. With the cache full, trying every tenant would only cost time."""
_STEP_SECONDS = 0.25
"""What a step that prefills should take, while streams wait for it."""
_MIN_PREFILL_TOKENS = 32
"""Fewer would save little time, because a step reads all the weights anyway."""
_DOUBLING_POSITION = 2048
"""Roughly where attention makes a small model's token cost twice as much."""
_FAILURES = {
    NOT_FINITE: (NOT_FINITE_REASON, False),
    DEAD_END: ("the grammar allows no next token, or is too complex to follow", True),
}


class Scheduler:
    """Each batch from `schedule` is owed one call of `complete`, in order."""

    def __init__(self, limits: WorkerInfo) -> None:
        self.kv_cache = KVCacheManager(limits)
        self.sequences: dict[int, Sequence] = {}
        self.in_flight: deque[Batch] = deque()
        self._limits, self._queues, self._prefill_budget = limits, TenantQueues(), PrefillBudget()
        self._sampling: list[Sequence] = []
        self._scoring: list[Sequence] = []
        """Running for logits only. The two kinds take turns, in batches of their own."""
        self._logits_turn = False
        self._arrivals = itertools.count()
        self._counts = Counter[str]()
        """Named after the fields of SchedulerStats."""

    def submit(self, request: Submit) -> list[Report]:
        try:
            if request.request_id in self.sequences:
                raise ProtocolError(f"request id {request.request_id} was used twice")
            request.check(self._limits)
        except ProtocolError as error:
            self.cancel(request.request_id)
            return [RequestFailure(request.request_id, str(error), request_at_fault=True)]
        root = self.kv_cache.roots.of(request.cache_scope)
        sequence = Sequence(request, next(self._arrivals), root)
        if sequence.next_row == sequence.end:
            nothing = ForwardOutput(self._counts["steps"], tokens=np.empty(0, np.int32))
            return [_progress([sequence.id], [0], bytearray([Finish.LENGTH]), nothing)]
        self.sequences[sequence.id] = sequence
        self._queues.enqueue(sequence)
        return []

    def cancel(self, request_id: int) -> None:
        if sequence := self.sequences.pop(request_id, None):
            sequence.ended = True
            if sequence.blocks:
                self._vacate(sequence)
                self._queues.stop(sequence)
            else:
                self._queues.remove(sequence)

    @property
    def is_streaming(self) -> bool:
        return any(sequence.is_streaming for sequence in self._sampling)

    def schedule(self, *, others_stream: bool = False) -> ForwardInput | None:
        """The next batch, or None if nothing can run until a result or a request arrives.

        If `others_stream`, another data rank's streams will wait for this batch too.
        """
        for logits_only in (self._logits_turn, not self._logits_turn):
            if not (self._running(logits_only) or self._queues.waiting):
                continue
            batch = Batch(self._limits, self.kv_cache.slots, logits_only=logits_only)
            self._prefill(batch, self._decode(batch), others_stream)
            if batch.sequences:
                self._logits_turn = not logits_only
                return self._launch(batch)
        return self.schedule_empty() if self.kv_cache.slots.vacated else None

    def schedule_empty(self) -> ForwardInput:
        return self._launch(Batch(self._limits, self.kv_cache.slots, logits_only=True))

    def complete(self, output: ForwardOutput) -> list[Report]:
        batch = self.in_flight.popleft()
        self._prefill_budget.learn(batch, output.times.total)
        if (acceptance := output.acceptance) is not None:
            self._counts["drafts"] += int(np.count_nonzero(acceptance.drafted))
            self._counts["drafted_tokens"] += int(acceptance.drafted.sum())
            self._counts["accepted_tokens"] += int(acceptance.accepted.sum())
        tokens = [] if output.tokens is None else output.tokens.tolist()
        failures: list[RequestFailure] = []
        if tokens and (acceptance or batch.discarded or output.has_faults):
            kept, failures = _resolve_rows(batch, tokens, acceptance, self.in_flight)
            if len(kept) < len(tokens):
                output, tokens = output.take(kept), [tokens[row] for row in kept]
        progress = _deliver(batch, tokens, output)
        finished = [] if progress is None else progress.request_ids[progress.finish > 0].tolist()
        for request_id in finished + [failure.request_id for failure in failures]:
            self.cancel(request_id)
        return [report for report in (*failures, progress) if report is not None]

    def stats(self) -> SchedulerStats:
        waiting = self._queues.waiting
        usage = self.kv_cache.pool.used / (self._limits.num_blocks - 1)
        return SchedulerStats(len(self.sequences) - waiting, waiting, usage, **self._counts)

    def _launch(self, batch: Batch) -> ForwardInput:
        # Sealing may swap a block that this step writes for its cached twin, so tables come first.
        attention = batch.attention()
        self.kv_cache.seal(batch)
        step = batch.build(self._counts["steps"], attention)
        self.in_flight.append(batch)
        self._counts["steps"] += 1
        return step

    def _running(self, logits_only: bool) -> list[Sequence]:
        return self._scoring if logits_only else self._sampling

    def _decode(self, batch: Batch) -> list[Sequence]:
        """Add each running sequence that lacks one token. Returns those that lack more."""
        running, block_size = self._running(batch.logits_only), self._limits.block_size
        # Room for the drafts of two steps, if there are blocks to spare. A large batch drafts less.
        ahead = 2 * min(self._limits.max_drafts, max(_DRAFT_ROWS // max(len(running), 1), 2))
        for sequence in [s for s in running if len(s.blocks) * block_size - ahead <= s.computed]:
            covered = len(sequence.blocks) * block_size
            if covered >= sequence.end:
                continue
            needed = sequence.computed == covered
            while needed and sequence.blocks and not self.kv_cache.pool.available:
                self._preempt(self._queues.preemption_victim(running))
            if sequence.blocks and (needed or self.kv_cache.pool.available > len(running)):
                self.kv_cache.grow(sequence)
        known = [s for s in running if s.computed < len(s.tokens) and s.computed < s.end]
        pending = [s for s in running if len(s.tokens) <= s.computed < s.end]
        if stalled := [s for s in running if s.deferrals and s.is_stalled]:
            known = [s for s in known if not s.is_stalled] + self._retries(stalled)
            pending = [s for s in pending if not s.is_stalled]
        batch.add_pending(pending[: min(batch.tokens_left, batch.rows_left)])
        prefilling = []
        for sequence in known:
            if sequence.computed + 1 < len(sequence.tokens):
                prefilling.append(sequence)
            elif batch.has_room:
                batch.add(sequence)
        return prefilling

    def _retries(self, stalled: list[Sequence]) -> list[Sequence]:
        """Their rows are likely to be wasted, and would slow everyone's steps, so they take turns.

        A tenant gets one more try for each of its sequences that is moving.
        """
        counts = Counter(sequence.tenant for sequence in stalled)
        tries = {t: _MIN_RETRIES + self._queues.running(t) - n for t, n in counts.items()}
        retries = []
        for sequence in sorted(stalled, key=lambda s: s.last_retry):
            if tries[sequence.tenant] and sequence.computed < sequence.known:
                tries[sequence.tenant] -= 1
                sequence.last_retry = self._counts["steps"]
                retries.append(sequence)
        return retries

    def _evict_stalled(self, waiting: Sequence, batch: Batch) -> bool:
        """A tenant that waits for its grammars must not keep a smaller one from running."""
        running, threshold = self._queues.running, self._queues.running(waiting.tenant) + 1
        stalled = [s for s in self._sampling if s.is_stalled and running(s.tenant) > threshold]
        if idle := [s for s in stalled if s not in batch.sequences]:
            self._preempt(self._queues.preemption_victim(idle))
        return bool(idle)

    def _prefill(self, batch: Batch, prefilling: list[Sequence], others_stream: bool) -> None:
        """Spend the rest of the budget on the prompts of running and waiting sequences."""
        if not (self._queues.waiting or prefilling):
            return
        is_limited = others_stream or self.is_streaming
        if is_limited:  # An encoder takes far longer than its few tokens suggest.
            batch.max_images = 1
        # A stream waits for a batch of each kind.
        share = 0.5 if self._scoring or batch.logits_only else 1
        heads, refusals = self._queues.heads(), 0
        while batch.has_room:
            if not batch.has_room_for_media:
                heads, prefilling = [], [s for s in prefilling if s.media is None]
            if not (self.kv_cache.slots.free or any(s.is_stalled for s in self._sampling)):
                heads.clear()
            if not (prefilling or heads):
                return
            # Images prefilled by turns would push each other out of the worker's encoder cache.
            begun = [s for s in prefilling if s.media and s.media.splits_image(s.computed)]
            sequence = self._queues.next_up(begun or prefilling + heads)
            if is_limited and self._prefill_budget.allowance(batch, sequence.computed, share) < 1:
                return
            if sequence.blocks:
                prefilling.remove(sequence)
            else:
                heads.remove(sequence)
                if not self._admit(sequence, batch):
                    refusals += 1
                    if refusals == _MAX_REFUSALS or self._queues.is_starving(sequence):
                        heads.clear()
                    continue
                heads += self._queues.behind(sequence)
            max_tokens = batch.tokens_left
            if is_limited:
                max_tokens = max(self._prefill_budget.allowance(batch, sequence.computed, share), 1)
            self._queues.note_turn(sequence)
            self.kv_cache.note_prefill(sequence)
            batch.add_chunk(sequence, max_tokens)

    def _admit(self, sequence: Sequence, batch: Batch) -> bool:
        # A preempted sequence has lost its slot, so it must wait to hear its last token.
        if sequence.logits_only != batch.logits_only or sequence.delivered < sequence.next_row:
            return False
        if batch.would_chunk(sequence):
            return False
        # Without a block to spare for each that generates, it would soon be preempted.
        while not self.kv_cache.admit(sequence, batch, spare_blocks=len(self._sampling)):
            needed = ceil_div(sequence.known, self._limits.block_size) + len(self._sampling)
            has_room = self.kv_cache.slots.free and self.kv_cache.pool.available >= needed
            if has_room or not self._evict_stalled(sequence, batch):
                return False
        self._queues.start(sequence)
        self._running(batch.logits_only).append(sequence)
        if self._limits.batching.caches_prefixes and not sequence.resumed:
            self._counts["prefix_queried_tokens"] += len(sequence.tokens)
            self._counts["prefix_hit_tokens"] += sequence.computed
        batch.admit(sequence)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self._queues.enqueue(sequence)
        self._queues.stop(sequence)
        sequence.resumed, sequence.deferrals = True, 0
        self._counts["preemptions"] += 1

    def _vacate(self, sequence: Sequence) -> None:
        self._running(sequence.logits_only).remove(sequence)
        self.kv_cache.release(sequence)


class PrefillBudget:
    """How much one step may prefill while streams are waiting for their next token."""

    def __init__(self) -> None:
        self._work: float | None = None
        """What fits in a step, counted in tokens at position 0."""

    def allowance(self, batch: Batch, position: int, share: float) -> int:
        """How many more tokens the batch may prefill at this position, in its share of the time."""
        if self._work is None:
            return batch.tokens_left
        decodes = len(batch.sequences) - len(batch.chunks)
        minimum = max(_MIN_PREFILL_TOKENS, decodes) - sum(map(len, batch.chunks))
        return max(
            int((share * self._work - _prefill_work(batch)) / _token_cost(position)), minimum
        )

    def learn(self, batch: Batch, seconds: float) -> None:
        if batch.chunks and seconds:
            fitting = _prefill_work(batch) * _STEP_SECONDS / seconds
            # A small, quick step is mostly overhead, so it does not show that less would fit.
            self._work = max(fitting, self._work or 0) if seconds < _STEP_SECONDS else fitting


def _prefill_work(batch: Batch) -> float:
    return sum(len(chunk) * _token_cost(chunk.start) for chunk in batch.chunks)


def _token_cost(position: int) -> float:
    return 1 + position / _DOUBLING_POSITION


def _resolve_rows(
    batch: Batch, tokens: list[int], acceptance: Acceptance | None, later: Iterable[Batch]
) -> tuple[list[int], list[RequestFailure]]:
    """Move sequences on past accepted drafts, and back to deferred rows.

    Returns the rows to keep, which neither follow a stop nor lack a token, and sets `row_counts`
    to match.
    """
    extras = acceptance.accepted.tolist() if acceptance else None
    first, failures = 0, []
    kept: list[int] = []
    for index, sequence in enumerate(batch.sequences):
        extra = extras[index] if extras else 0
        rows = range(first, first + batch.row_counts[index] + extra)
        first, count = rows.stop, 0
        if not (sequence.ended or sequence in batch.discarded):
            sequence.computed += extra
            sequence.next_row += extra
            for row in rows:
                if (token := tokens[row]) == DEFERRED:
                    _run_again(sequence, sequence.delivered + count, later)
                elif token < 0:
                    failures.append(RequestFailure(sequence.id, *_FAILURES[token]))
                    sequence.ended = True
                count += token >= 0
                if token < 0 or (extra and token in sequence.stop_tokens):
                    break
        batch.row_counts[index] = count
        kept += rows[:count]
    return kept, failures


def _deliver(batch: Batch, tokens: list[int], output: ForwardOutput) -> Progress | None:
    """Append the tokens to their sequences. None if no sequence wants the rows."""
    finish, row, wanted = bytearray(len(batch.sequences)), -1, False
    for index, sequence in enumerate(batch.sequences):
        rows = batch.row_counts[index]
        row += rows
        if sequence.ended or not rows:
            continue
        wanted = True
        sequence.delivered += rows
        sequence.deferrals = 0
        if tokens and (generated := sequence.delivered + 1 - len(sequence.tokens)) > 0:
            sequence.tokens.extend(tokens[row + 1 - generated : row + 1])
            if tokens[row] in sequence.stop_tokens:
                finish[index] = Finish.STOP
        if sequence.delivered == sequence.end:
            finish[index] = finish[index] or Finish.LENGTH
    ids = [sequence.id for sequence in batch.sequences]
    return _progress(ids, batch.row_counts, finish, output) if wanted else None


def _progress(
    ids: list[int], rows: list[int], finish: bytearray, output: ForwardOutput
) -> Progress:
    """Leaves out the sequences that have nothing to report."""
    columns = np.array(ids, np.int64), np.array(rows, np.int32), np.frombuffer(finish, np.uint8)
    if 0 in rows:
        keep = (columns[1] > 0) | (columns[2] > 0)
        columns = columns[0][keep], columns[1][keep], columns[2][keep]
    return Progress(*columns, output)


def _run_again(sequence: Sequence, position: int, later: Iterable[Batch]) -> None:
    sequence.computed = sequence.next_row = position
    sequence.deferrals += 1
    for batch in later:
        if sequence in batch.sequences:
            batch.discarded.add(sequence)
