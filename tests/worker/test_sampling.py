"""Sampling against transformers' filters and against the distribution that it should draw from."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from onward_protocol.sampling import NOT_FINITE
from onward_worker.kernels import cpu, ops
from tests.worker.batches import sampling_rows

either = pytest.mark.parametrize(
    "sample", [cpu.sample, ops.sample.portable], ids=["cpu", "portable"]
)


def random_logits(rows, vocab_size):
    return 2 * torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(0))


@either
@pytest.mark.parametrize("varied", ["seed", "row_positions"])
@pytest.mark.parametrize(
    "filters",
    [{}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.1}, {"top_k": 12, "top_p": 0.9, "min_p": 0.02}],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(sample, varied, filters):
    draws, logits = 20_000, random_logits(1, 45)
    scores = logits / 1.4
    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    for name, value in filters.items():
        scores = warpers[name](value)(None, scores)
    expected = scores.softmax(1)[0] * draws
    rows = sampling_rows(draws, temperature=1.4, **{varied: list(range(draws))}, **filters)
    counts = sample(logits.repeat(draws, 1), rows).bincount(minlength=45)
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt()).all()


@given(
    vocab_size=st.sampled_from([20, 32, 33, 1000]),
    temperature=st.sampled_from([1, 0, 0.3, 1e30]),
    top_k=st.sampled_from([0, 1, 7, 2**31 - 1]),
    top_p=st.sampled_from([1, 0, 0.51]),
    min_p=st.sampled_from([0, 0.05, 1]),
    seed=st.integers(-(2**63), 2**63 - 1),
)
def test_the_cpu_kernel_draws_the_reference_token(vocab_size, **settings):
    logits = random_logits(4, vocab_size)
    rows = sampling_rows(4, row_positions=[0, 1, 2, 8191], **settings)
    assert cpu.sample(logits, rows).tolist() == ops.sample.portable(logits, rows).tolist()


@either
@pytest.mark.parametrize("temperature", [0, 1e-6, 1e-40])
def test_a_tiny_temperature_is_greedy(sample, temperature):
    logits = random_logits(8, 1000)
    assert (
        sample(logits, sampling_rows(8, temperature=temperature)).tolist()
        == logits.argmax(1).tolist()
    )


@either
def test_targets_are_scored_and_bad_rows_fail_alone(sample):
    logits = random_logits(4, 100)
    logits[1, 99], logits[2, 0] = torch.nan, torch.inf
    tokens = sample(logits, sampling_rows(4, temperature=0, targets=[17, -1, 3, -1]))
    assert tokens.tolist() == [17, NOT_FINITE, NOT_FINITE, logits[3].argmax()]


@pytest.mark.parametrize("vocab_size", [20, 33, 49_152])
def test_logprobs(vocab_size):
    logits = random_logits(4, vocab_size)
    tokens, wanted = torch.tensor([[3, 0, 19, 7], [-1, 0, 3, 20]], dtype=torch.int32)
    expected = ops.logprobs.portable(logits, tokens, wanted)
    torch.testing.assert_close(cpu.logprobs(logits, tokens, wanted), expected)
