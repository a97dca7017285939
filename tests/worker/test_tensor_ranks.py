"""Layers divided among tensor ranks, against transformers."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from onward_protocol import OnwardError
from onward_protocol.parallel import Rank
from onward_worker.distributed import rendezvous
from onward_worker.distributed.groups import RankGroup
from onward_worker.layers.attention import divide_heads
from tests.checkpoints import save_tiny_llama
from tests.image_models import save_tiny_qwen
from tests.worker.agreement import all_logits, expected_logits, mixed_logits
from tests.worker.batches import load
from tests.worker.hybrid import save_tiny_hybrid
from tests.worker.packers import save_quantized
from tests.worker.test_dense_families import save, save_gpt2
from tests.worker.test_fp8 import quantize
from tests.worker.test_image_families import logits_in_chunks, prompts_of

llama = functools.partial(save_tiny_llama, vocab_size=300)
CASES = {
    "biases, tied, more ranks than KV heads": (
        functools.partial(llama, attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
        3,
    ),
    "odd sizes": (functools.partial(llama, hidden_size=72, intermediate_size=101, head_dim=24), 2),
    "Gemma 3": (functools.partial(save, family="Gemma3"), 2),
    "GPT-2": (save_gpt2, 2),
    "Qwen3.5": (functools.partial(save_tiny_hybrid, vocab_size=300), 2),
}


def groups_of(size):
    groups = [RankGroup() for _ in range(size)]
    for rank, group in enumerate(groups):
        group.rank, group.size = rank, size
    return groups


def assert_tiles(parts, total):
    assert (parts[0].start, parts[-1].stop) == (0, total)
    assert all(left.stop == right.start for left, right in pairwise(parts))
    assert all(part.size > 0 and part.total == total for part in parts)


@given(st.integers(1, 16), st.integers(1, 200_000) | st.integers(1, 300))
def test_parts_cover_a_dimension_once(size, total):
    assume(total >= size * size)
    parts = [group.part(total) for group in groups_of(size)]
    assert_tiles(parts, total)
    assert len({part.size for part in parts[:-1]}) <= 1
    assert parts[-1].size <= parts[0].size


@given(st.integers(1, 16), st.integers(1, 9), st.integers(1, 9))
def test_each_query_head_has_one_rank_which_has_its_keys(size, kv_heads, group):
    heads = kv_heads * group
    if size > heads:
        with pytest.raises(OnwardError, match="more than"):
            divide_heads(heads, kv_heads, groups_of(size)[0])
        return
    shares = [divide_heads(heads, kv_heads, ranks) for ranks in groups_of(size)]
    assert_tiles([queries for queries, _ in shares], heads)
    for queries, keys in shares:
        for index, head in enumerate(range(queries.start, queries.stop)):
            assert keys.start + index // (queries.size // keys.size) == head // group


def run_rank(folder, rank, work, options, apart):
    """With `apart`, each rank seems to have a host of its own."""
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with pytest.MonkeyPatch.context() as patch:
        if apart:
            patch.setattr(rendezvous, "_host_identity", lambda: str(rank.index))
        result = work(load(folder, rank=rank, max_num_seqs=4, max_model_len=512, **options))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return result


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """Returns what `work` gives on every rank, which must be the same bits."""

    def run(folder, size, work, apart=False, **options):
        meeting = str(tmp_path_factory.mktemp("ranks") / "store")
        ranks = [Rank(index, size, rendezvous=meeting) for index in range(size)]
        futures = [pool.submit(run_rank, str(folder), r, work, options, apart) for r in ranks]
        first, *others = [future.result(300) for future in futures]
        for other in others:
            np.testing.assert_array_equal(other, first)
        return first

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # So the ranks import torch once between them.
    pool = ProcessPoolExecutor(3, context)
    yield run
    for process in pool._processes.values():  # After a failure, some wait in a collective.
        process.kill()
    pool.shutdown()


def whole_and_mixed(runner):
    return np.stack([all_logits(runner), mixed_logits(runner)])


def assert_close(logits, expected, tolerance=1e-4):
    np.testing.assert_array_equal(*logits)
    np.testing.assert_allclose(logits[0], expected, atol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_ranks_agree_with_transformers(on_ranks, tmp_path, case):
    make, size = CASES[case]
    expected = expected_logits(make(tmp_path))
    for dtype, tolerance in (("float32", 1e-4), ("auto", 0.08 if case == "Qwen3.5" else 0.04)):
        assert_close(on_ranks(tmp_path, size, whole_and_mixed, dtype=dtype), expected, tolerance)


def test_fp8_blocks_that_straddle_ranks(on_ranks, tmp_path):
    expected = quantize(tmp_path)
    assert_close(on_ranks(tmp_path, 2, whole_and_mixed, dtype="float32"), expected)


@pytest.mark.parametrize("scheme", ["GPTQ, act-order", "AWQ", "NVFP4"])
def test_codes_whose_groups_straddle_ranks(on_ranks, tmp_path, scheme):
    expected = save_quantized(tmp_path, scheme)
    for dtype, tolerance in (("float32", 1e-4), ("auto", 0.1)):
        assert_close(on_ranks(tmp_path, 2, whole_and_mixed, dtype=dtype), expected, tolerance)


def test_images(on_ranks, tmp_path):
    folder = save_tiny_qwen(tmp_path)
    work = functools.partial(logits_in_chunks, prompts=list(prompts_of(folder)), size=50)
    expected = work(load(folder, dtype="float32"))
    np.testing.assert_allclose(on_ranks(folder, 2, work, dtype="float32"), expected, atol=1e-4)


@pytest.mark.parametrize("size", [2, 3])
def test_gloo_gives_what_shared_memory_gives(on_ranks, tmp_path, size):
    """In a recording, and on the portable kernels, which take a GPU's path.

    With three ranks, the order of a sum shows.
    """
    run = functools.partial(on_ranks, llama(tmp_path), size, whole_and_mixed, dtype="float32")
    shared = run()
    np.testing.assert_array_equal(run(apart=True), shared)
    np.testing.assert_allclose(run(device="portable"), shared, atol=1e-4)
