import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from onward_worker.kernels import ops
from onward_worker.kernels import triton as kernels
from onward_worker.kernels.ops import AttentionSpec
from onward_worker.kernels.triton import attend, deterministic, paged
from tests.worker.batches import metadata_of
from tests.worker.triton.device import (
    DEVICE,
    assert_close,
    attention_operands,
    each_dtype,
    filled_cache,
    indices,
    randn,
)

pytestmark = pytest.mark.triton

BATCHES = {
    "prefill": ([1, 32, 0, 67], [0, 0, 0, 0]),
    "chunked": ([2, 33], [31, 160]),
    "decode": ([1, 1, 1, 1], [0, 31, 32, 260]),
    "decode with stopped sequences": ([0, 1, 0, 0, 1, 0], [0, 63, 40, 0, 64, 7]),
    "mixed": ([3, 0, 1, 2], [0, 0, 127, 4]),
    "all stopped": ([0, 0], [0, 9]),
    "empty": ([], []),
}


def check(query, cache, metadata, window=None, attention=kernels.attention, **options):
    spec = AttentionSpec(window, **options)
    actual = attention(query, cache, metadata, spec)
    assert actual.dtype == query.dtype
    expected = ops.attention.portable(query.float(), cache.float(), metadata, spec)
    assert_close(actual, expected)


@each_dtype
@pytest.mark.parametrize("batch", BATCHES)
def test_each_kind_of_batch(batch, dtype):
    check(*attention_operands(*BATCHES[batch], dtype=dtype))


@pytest.mark.parametrize("batch", ["mixed", "all stopped", "empty"])
def test_deterministic_attention_matches_the_reference(batch):
    check(*attention_operands(*BATCHES[batch], (2, 1, 16)), 50, deterministic.attention)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("path", ["paged", "deterministic", "flash"])
def test_scale_causality_and_bias(monkeypatch, path, causal):
    monkeypatch.setattr(attend, "LONG_PROMPT", 1)
    operands = attention_operands([70, 0, 2], [0, 0, 0 if path == "flash" else 131], (2, 1, 16))
    attention = deterministic.attention if path == "deterministic" else kernels.attention
    check(*operands, attention=attention, scale=0.7, causal=causal)
    check(*operands, attention=attention, causal=causal, bias=randn(2, 267))


@each_dtype
@pytest.mark.parametrize("shape", [(2, 2, 8), (6, 2, 80), (4, 1, 128), (1, 1, 256), (71, 1, 6)])
def test_head_counts_and_sizes(shape, dtype):
    check(*attention_operands([3], [62], shape, dtype))
    check(*attention_operands([1], [129], shape, dtype))


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 200)), min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from([None, 1, 5, 32, 64, 65, 130, 2**40]),
)
def test_ragged_batches_and_windows(lengths, decode, window):
    query_lens = [min(new, 1) if decode else new for new, _ in lengths]
    check(*attention_operands(query_lens, [old for _, old in lengths], (3, 1, 16)), window)


@pytest.mark.parametrize("new", [1, 9])
@pytest.mark.parametrize("attention", [kernels.attention, ops.attention.portable])
def test_a_window_holds_that_many_keys(attention, new):
    """Queries of zeros weigh keys alike, so each result is the mean of the visible values."""
    query, cache, metadata = attention_operands([new], [140], (1, 1, 16))
    values = cache[metadata.indices, 1].flatten(0, 2)
    expected = torch.stack([values[end - 20 : end].mean(0) for end in range(141, 141 + new)])
    assert_close(attention(query * 0, cache, metadata, AttentionSpec(window=20)), expected)


def test_more_sequences_than_one_search_reads():
    check(*attention_operands([1, *[0] * 280, 1, 1], [5, *[0] * 280, 33, 2], (2, 1, 16)))


def test_decode_trusts_only_the_lengths_on_the_device():
    """As in a graph: the whole context as the longest length, and rows that share their blocks."""
    cache, tables = filled_cache([130], 1, 16, torch.float32)
    cache[0, :, 0] = 1
    metadata = metadata_of([1] * 4, [127, 128, 129, 0], [*tables.tolist() * 3, [0] * 5], DEVICE)
    replayed = dataclasses.replace(
        metadata,
        meta=dataclasses.replace(metadata.meta, max_kv_len=131072),
        host=None,
        indices=torch.cat([metadata.indices, indices([2**30] * 9)]),
    )
    query = randn(4, 2, 16)
    expected = ops.attention.portable(query, cache, metadata, AttentionSpec())
    assert_close(kernels.attention(query, cache, replayed, AttentionSpec()), expected)
    assert_close(deterministic.attention(query, cache, replayed, AttentionSpec()), expected)


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize(("new", "cached"), [([1, 1, 1], [3, 300, 70]), ([1, 1, 5], [3, 300, 0])])
def test_only_a_long_context_is_split_in_a_full_batch(monkeypatch, new, cached, window):
    masses, merge = [], paged._merge

    class Watch:
        def __getitem__(self, grid):
            return lambda *args: masses.append(args[1]) or merge[grid](*args)

    monkeypatch.setattr(paged, "_merge", Watch())
    for module in (attend, paged):
        monkeypatch.setattr(module, "KEYS_PER_SPLIT", 100)
    for kind in ("_DECODE", "_APPEND"):
        monkeypatch.setattr(attend, kind, (paged.MIN_TILE, 1))  # One program fills the device.
    check(*attention_operands(new, cached, (1, 1, 16)), window)
    assert masses[0].isfinite().sum(1).tolist() == [1, 2 if window else 4, *[1] * new[2]]


def test_a_nan_reaches_its_own_sequence_only():
    query, cache, metadata = attention_operands([1, 1], [300, 300], (2, 1, 16))
    cache[metadata.indices[3].item(), 0, 5] = torch.nan
    spoiled, sound = kernels.attention(query, cache, metadata, AttentionSpec())
    assert spoiled.isnan().all()
    assert sound.isfinite().all()


@each_dtype
@pytest.mark.parametrize(("window", "expected_calls"), [(None, 1), (70, 1), (69, 0)])
def test_long_prompts_use_torch_unless_a_window_cuts_them(
    monkeypatch, window, expected_calls, dtype
):
    calls, flash = [], attend._flash_attention
    monkeypatch.setattr(attend, "LONG_PROMPT", 30)
    monkeypatch.setattr(attend, "_flash_attention", lambda *args: calls.append(1) or flash(*args))
    check(*attention_operands([33, 0, 70], [0, 0, 0], dtype=dtype), window)
    if DEVICE == "cpu":  # On a GPU, torch has the last word.
        assert len(calls) == expected_calls
