"""Sequences that wait for their grammars cost other tenants little, and still get their answers."""

from dataclasses import replace

import numpy as np
import pytest

from onward_protocol.guidance import LogitsProcessors
from onward_protocol.sampling import DEFERRED
from tests.scheduler.fake_worker import generate, limits, undisturbed
from tests.scheduler.rig import Rig

SLOW_SEED = 7


def slow(request_id):
    grammar = LogitsProcessors(3, grammar=np.zeros(1, np.uint8))
    return replace(
        generate(request_id, [1, 2, 3], 5, seed=SLOW_SEED), logits_processors=grammar, tenant="slow"
    )


def stall(rig):
    """The slow requests get no token until the returned function is called."""
    compute = rig.worker.compute

    def defer(batch):
        output = compute(batch)
        output.tokens[batch.sampling.seed.repeat(batch.logit_rows) == SLOW_SEED] = DEFERRED
        return output

    rig.worker.compute = defer
    return lambda: setattr(rig.worker, "compute", compute)


@pytest.mark.parametrize(
    "sizes", [{"max_num_seqs": 64}, {"max_num_seqs": 32}, {"max_num_seqs": 64, "num_blocks": 60}]
)
def test_another_tenant_is_served_meanwhile_in_small_steps(sizes):
    rig, requests = Rig(limits(**sizes)), [slow(index) for index in range(32)]
    release = stall(rig)
    rig.submit(*requests)
    for _ in range(10):
        rig.step()
    rig.submit(other := generate(99, [4] * 12, 8))
    for _ in range(12):
        rig.step()
    assert rig.inbox.outcome(other) == undisturbed(other)
    assert max(batch.meta.num_sequences for batch in rig.batches[-9:-4]) <= 6
    release()
    rig.run()
    assert [rig.inbox.outcome(each) for each in requests] == list(map(undisturbed, requests))


def test_an_idle_worker_is_told_to_free_a_cancelled_grammar():
    rig = Rig(limits())
    rig.submit(slow(0))
    rig.step()
    rig.scheduler.cancel(0)
    [batch] = rig.run()
    assert batch.guidance.vacated.tolist() == rig.batches[0].sampling.slots.tolist()
