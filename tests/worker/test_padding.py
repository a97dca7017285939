"""Padding and attention metadata, on worked examples, for the reference and the CPU kernels."""

import pytest
import torch

from onward_protocol.forward import ForwardType
from onward_worker.kernels import cpu, ops
from tests.worker.batches import metadata_of, packing_of

either = pytest.mark.parametrize("tuned", [False, True], ids=["portable", "cpu"])


def kernel(name, tuned):
    return getattr(cpu, name) if tuned else getattr(ops, name).portable


@either
@pytest.mark.parametrize(
    ("lens", "cu", "slot_per_token", "offsets"),
    [
        ([3, 0, 1, 2], [0, 3, 3, 4, 6], [0, 0, 0, 2, 3, 3], [0, 0, 0, 5, 8, 8]),
        ([3, 0, 3, 2], [0, 3, 3, 6, 8], [0, 0, 0, 2, 2, 2, 3, 3], [0, 0, 0, 5, 5, 5, 6, 6]),
        ([0, 0, 0, 0], [0] * 5, [], []),
        ([], [0], [], []),
    ],
)
def test_remove_padding(tuned, lens, cu, slot_per_token, offsets):
    packing = packing_of(lens, lens)
    padded_indices = torch.arange(16, dtype=torch.int32).view(4, 4)
    packed = kernel("remove_padding", tuned)(padded_indices, packing)
    assert (packed - torch.arange(len(packed))).tolist() == offsets
    assert packing.cu_seqlens_q.tolist() == cu
    assert packing.batch_id_per_token.tolist() == slot_per_token


@either
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("lens", "rows", "expected"),
    [
        pytest.param([3, 0, 1, 2], [1, 1, 1, 1], [2, None, 3, 5], id="plain"),
        pytest.param([3, 0, 3, 2], [1, 0, 3, 1], [2, 3, 4, 5, 7], id="speculative"),
        pytest.param([2, 1], [2, 1], [0, 1, 2], id="every row"),
        pytest.param([0, 0], [1, 1], [None, None], id="no tokens, plain"),
        pytest.param([0, 0], [0, 0], [], id="no tokens, speculative"),
        pytest.param([], [], [], id="no sequences"),
    ],
)
def test_rebuild_padding(tuned, dtype, lens, rows, expected):
    hidden = torch.arange(1, sum(lens) + 1, dtype=dtype)[:, None].repeat(1, 5)
    selected = kernel("rebuild_padding", tuned)(hidden, packing_of(lens, rows))
    assert (selected.dtype, selected.shape) == (dtype, (len(expected), 5))
    assert selected.tolist() == [[0 if row is None else row + 1] * 5 for row in expected]


def test_metadata_of_a_mixed_batch(monkeypatch):
    monkeypatch.setattr("onward_worker.kernels.layout.BLOCK_SIZE", 4)
    metadata = metadata_of([3, 1], cached=[3, 7], tables=[[5, 2], [7, 3]])
    expected = {
        "positions": [3, 4, 5, 7],
        "cache_slots": [23, 8, 9, 15],
        "cu_seqlens_q": [0, 3, 4],
        "cu_seqlens_kv": [0, 6, 14],
        "indptr": [0, 2, 4],
        "indices": [5, 2, 7, 3],
        "last_page_len": [2, 4],
    }
    assert {name: getattr(metadata, name).tolist() for name in expected} == expected
    mask = ops.append_mask(3, 6, "cpu").int().tolist()
    assert mask == [[1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 1, 1]]


@pytest.mark.parametrize(
    ("lens", "cached", "kind", "indices"),
    [
        ([33, 1], [0, 0], ForwardType.PREFILL, [1, 2, 3]),
        ([2, 5], [30, 0], ForwardType.CHUNKED_PREFILL, [1, 3]),
        ([1, 1], [32, 31], ForwardType.DECODE, [1, 2, 3]),
        ([1, 5], [3, 0], ForwardType.MIXED, [1, 3]),
        ([0, 0], [0, 0], ForwardType.EMPTY, []),
    ],
)
def test_each_kind_of_batch_lists_only_occupied_pages(lens, cached, kind, indices):
    metadata = metadata_of(lens, cached, [[1, 2], [3, 4]])
    assert (metadata.meta.forward_type, metadata.indices.tolist()) == (kind, indices)
    assert metadata.last_page_len.min() > 0
