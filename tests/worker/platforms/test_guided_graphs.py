"""Logits processors on an accelerator, whose graphs leave the rows to be sampled afterwards."""

import dataclasses

import numpy as np

from onward_protocol.forward import PENDING
from onward_protocol.guidance import Guidance, GuideStart, LogitsProcessors
from tests.worker.batches import block_tables, ints, load, make_batch, sampled

SMALL = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 8, "max_model_len": 32}
PROCESSORS = LogitsProcessors(
    1, frequency_penalty=60, bias_tokens=ints([7, 9]), biases=np.float32([100, 90])
)


def generate(runner):
    """Of three sequences, the second has logits processors."""
    tokens, logprobs = [], []
    for position in range(4):
        chunks = [[PENDING if position else first] for first in (3, 4, 5)]
        batch = make_batch(chunks, [position] * 3, block_tables([4] * 3))
        batch = sampled(batch, temperature=1, seed=[1, 2, 3], num_logprobs=0)
        starts = () if position else (GuideStart(1, PROCESSORS, ints([])),)
        output = runner.run(dataclasses.replace(batch, guidance=Guidance(ints([1]), starts)))
        tokens.append(output.tokens.tolist())
        logprobs.append(output.logprobs.chosen.tolist())
    return tokens, logprobs


def test_graphs_follow_rules_as_plain_operations_do(toy, tiny_model):
    expected_tokens, expected_logprobs = generate(load(tiny_model, device="portable", **SMALL))
    runner = load(tiny_model, device="toy", **SMALL)
    assert runner.graphs is not None
    tokens, logprobs = generate(runner)
    assert tokens == expected_tokens
    assert [step[1] for step in tokens] == [7, 9, 7, 9]
    np.testing.assert_allclose(logprobs, expected_logprobs, atol=1e-4)
