import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from onward_protocol.sampling import DEFERRED, NOT_FINITE, SAMPLE
from onward_worker.kernels import ops
from onward_worker.kernels import triton as kernels
from onward_worker.kernels.triton import chunks
from tests.worker.batches import sampling_rows
from tests.worker.triton.device import DEVICE, assert_close, each_dtype, indices, randn

pytestmark = pytest.mark.triton

TWO_CHUNKS = chunks.CHUNK.value + 900


def check(logits, **settings):
    rows = sampling_rows(len(logits), DEVICE, **settings)
    tokens = kernels.sample(logits, rows)
    assert tokens.dtype == torch.int32
    assert tokens.tolist() == ops.sample.portable(logits, rows).tolist()
    return tokens.tolist()


def test_no_rows():
    logits = randn(0, 100)
    assert check(logits) == []
    scored = kernels.logprobs(logits, indices([]), indices([]))
    assert [tuple(part.shape) for part in scored] == [(0,), (0, 20), (0, 20), (0,)]


@each_dtype
def test_greedy_takes_the_first_of_equal_peaks_unless_given_a_target(dtype):
    logits = randn(3, TWO_CHUNKS, dtype=dtype) - 20
    logits[0, [7, 9, -1]], logits[1, -1] = -1, -1
    assert check(logits, temperature=0, targets=[SAMPLE, SAMPLE, 5]) == [7, TWO_CHUNKS - 1, 5]


def test_rows_with_targets_are_not_drawn_beside_rows_that_are():
    targets = [DEFERRED, SAMPLE, 5]
    assert check(randn(3, 300), top_k=9, top_p=0.8, targets=targets)[::2] == [DEFERRED, 5]


def test_a_row_that_is_not_finite_gets_no_token_and_no_logprobs():
    logits = randn(4, TWO_CHUNKS)
    logits[0, 3], logits[1, -1], logits[2, 0] = torch.nan, torch.inf, -torch.inf
    tokens = check(logits, temperature=[1, 0, 1, 0])
    assert [token == NOT_FINITE for token in tokens] == [True, True, True, False]
    for part in kernels.logprobs(logits, indices(tokens), indices([2] * 4)):
        assert not part[:3].any()


def test_draws_use_the_reference_noise():
    seeds = [0, 1, -1, 2**63 - 1, -(2**63), 2**32, 5, 5]
    logits = randn(1, TWO_CHUNKS).expand(8, -1)
    assert len(set(check(logits, seed=seeds, row_positions=[0] * 7 + [131071]))) == 8


def test_extreme_settings_are_greedy():
    logits = randn(5, 300, dtype=torch.bfloat16)
    logits[:, 17] = 5
    settings = {"temperature": [1e-6, 1e-40, 9, 9, 9], "top_k": [0, 0, 1, 0, 2**31 - 1]}
    assert check(logits, top_p=[1, 1, 1, 0, 1], min_p=[0, 0, 0, 0, 1], **settings) == [17] * 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("centre", [-3.0, 3.0])
def test_a_cutoff_parts_neighbouring_values(dtype, centre):
    """A hundred tokens lie one last bit below the best two, and would win most draws."""
    above = torch.tensor(centre, dtype=dtype)
    for _ in range(3):
        below, above = above, torch.nextafter(above, above + 1)
    logits = below.repeat(2, 102)
    logits[:, [40, 90]] = above
    assert set(check(logits.to(DEVICE), top_k=[2, 0], top_p=[1, 0.01], seed=[1, 2])) <= {40, 90}


def test_equal_logits_are_kept_together():
    logits = torch.full((1, 60), -0.0, dtype=torch.bfloat16, device=DEVICE)
    logits[0, 0] = 0
    assert check(logits, top_k=1) != [0]


@settings(max_examples=10)
@given(
    st.sampled_from([21, 1000, TWO_CHUNKS]),
    st.sampled_from([0.3, 1.0, 4.0]),
    st.sampled_from([0, 3, 50, 4500]),
    st.sampled_from([0.2, 0.9, 1.0]),
    st.sampled_from([0.0, 0.1]),
    st.integers(0, 2**40),
)
def test_filters_together(vocab, temperature, top_k, top_p, min_p, seed):
    torch.manual_seed(seed)
    logits = 2 * randn(1, vocab, dtype=torch.float16)
    check(logits, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed)


def test_programs_that_take_several_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_ENOUGH_PROGRAMS", 4)
    logits = randn(2, 2 * chunks.CHUNK.value + 1, dtype=torch.bfloat16)
    logits[0, -1] = 6
    check(logits, temperature=[0, 2], top_k=[0, 300], top_p=[1, 0.5])


@each_dtype
@pytest.mark.parametrize("vocab", [20, 2 * chunks.CHUNK.value + 3])
def test_logprobs(vocab, dtype):
    logits, tokens = 3 * randn(4, vocab, dtype=dtype), indices([0, vocab - 1, 3, 4])
    logits[3, -1] = 15
    wanted = indices([-1, 0, 3, 20])
    actual = kernels.logprobs(logits, tokens, wanted)
    expected = ops.logprobs.portable(logits, tokens, wanted)
    assert_close(actual.chosen, expected.chosen)
    assert_close(actual.top_logprobs, expected.top_logprobs)
    assert torch.equal(actual.ranks, expected.ranks)
    # Equal logits may come in either order.
    named = [logits.gather(1, result.top_tokens.long()) for result in (actual, expected)]
    assert torch.equal(*named)
    assert len(set(actual.top_tokens[3].tolist())) == 20
