"""Takes a step's output into its sequences, and turns it into reports for the server."""

from collections.abc import Iterable

import numpy as np

from onward_protocol.forward import ForwardOutput
from onward_protocol.requests import Finish, Progress, RequestFailure
from onward_protocol.sampling import DEAD_END, DEFERRED, NOT_FINITE, NOT_FINITE_REASON
from onward_scheduler.batch import Batch
from onward_scheduler.sequence import Sequence

_FAILURES = {
    NOT_FINITE: (NOT_FINITE_REASON, False),
    DEAD_END: ("the grammar allows no next token, or is too complex to follow", True),
}


def settle(
    batch: Batch, output: ForwardOutput, later: Iterable[Batch]
) -> tuple[ForwardOutput, list[RequestFailure]]:
    """Move sequences on past accepted drafts, and back to deferred rows.

    Returns the output without the rows that follow a stop or lack a token, and sets `row_counts`
    to match.
    """
    if output.tokens is None or not (output.acceptance or batch.void or output.has_faults):
        return output, []
    tokens = output.tokens.tolist()
    extras = output.acceptance.accepted.tolist() if output.acceptance else None
    first, failures = 0, []
    kept: list[int] = []
    for index, sequence in enumerate(batch.sequences):
        extra = extras[index] if extras else 0
        rows = range(first, first + batch.row_counts[index] + extra)
        first, count = rows.stop, 0
        if not (sequence.ended or sequence in batch.void):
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
    return (output if len(kept) == len(tokens) else output.take(kept)), failures


def deliver(batch: Batch, output: ForwardOutput) -> Progress | None:
    """None if no sequence wants the rows."""
    tokens = [] if output.tokens is None else output.tokens.tolist()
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
    return progress(ids, batch.row_counts, finish, output) if wanted else None


def progress(ids: list[int], rows: list[int], finish: bytearray, output: ForwardOutput) -> Progress:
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
            batch.void.add(sequence)
