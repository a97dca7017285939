"""Tensor ranks whose grammars are late at different times."""

import itertools
from concurrent.futures import Future
from unittest.mock import Mock

import numpy as np
import pytest

from onward_protocol.guidance import LogitsProcessors
from onward_protocol.sampling import DEFERRED, SAMPLE
from onward_worker.tasks.generate.guidance.processors import ProcessorState
from onward_worker.tasks.generate.guidance.sampler import LogitsEdits


class SlowGrammar:
    """It has one job, as the real one does, which ends only between steps."""

    def __init__(self, ready_for):
        self.asked, self.job = ready_for, Future()
        self.finish()

    def finish(self):
        if not self.job.done():
            self.job.set_result(np.ones(1, np.int32))

    def mask_after(self, generated):
        if self.job.done() and not self.has_asked(generated):
            self.asked, self.job = generated.tolist(), Future()
        return self.job

    def has_asked(self, generated):
        return generated.tolist() == self.asked


def step(states, position, rows):
    """Returns the first row's target."""
    all_edits = [LogitsEdits(np.full(rows, SAMPLE, np.int32)) for _ in states]
    for (state, edits), row in itertools.product(zip(states, all_edits, strict=True), range(rows)):
        state.follow(position + row, [7])
        edits.add(row, state, deadline=0)
    least = np.min([edits.targets for edits in all_edits], axis=0)
    for state, edits in zip(states, all_edits, strict=True):
        edits.agree(Mock(least=lambda _: least))
        state.grammar.finish()
    return least[0]


@pytest.mark.parametrize("drafts", [0, 2])
def test_ranks_do_not_take_turns_at_being_late(drafts):
    start = Mock(logits_processors=LogitsProcessors(1), prefix_ids=np.empty(0, np.int32))
    states = [ProcessorState(start, None, None) for _ in range(2)]
    states[0].grammar, states[1].grammar = SlowGrammar([]), SlowGrammar(None)
    for _ in range(3 if drafts else 2):
        if step(states, 0, 1 + drafts) != DEFERRED:
            return
        assert step(states, 1, 1) == DEFERRED  # It was already in flight.
    pytest.fail("the row is deferred again and again")
