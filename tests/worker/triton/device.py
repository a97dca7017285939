"""Where the kernels run in these tests, and the operands that several tests share."""

import pytest
import torch

from onward_worker.kernels.operands import BLOCK_SIZE
from tests.worker.batches import block_tables, metadata_of

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"

# The interpreter's bfloat16 matmuls are wrong.
_BFLOAT16 = [pytest.param(torch.bfloat16, marks=pytest.mark.gpu)] if ON_GPU else []
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, *_BFLOAT16], ids=str)

_TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def indices(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_close(actual, expected):
    """Within the rounding of `actual`, so that `expected` may be a float32 reference."""
    tolerance = _TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance)


def filled_cache(kv_lens, kv_heads, head_dim, dtype):
    """The second layer of a cache, NaN wherever no sequence has a token, and its block tables."""
    tables = block_tables(kv_lens)
    shape = (tables.max(initial=0) + 1, 2, 2, BLOCK_SIZE, kv_heads, head_dim)
    cache = torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)[:, 1]
    for table, length in zip(tables, kv_lens, strict=True):
        positions = torch.arange(length)
        blocks = torch.from_numpy(table)[positions // BLOCK_SIZE]
        cache[blocks, :, positions % BLOCK_SIZE] = randn(length, 2, kv_heads, head_dim, dtype=dtype)
    return cache, tables


def attention_operands(query_lens, cached, shape=(4, 2, 16), dtype=torch.float32):
    """The query, cache and metadata. `shape` is heads, KV heads and head size."""
    heads, kv_heads, head_dim = shape
    kv_lens = [new + old for new, old in zip(query_lens, cached, strict=True)]
    cache, tables = filled_cache(kv_lens, kv_heads, head_dim, dtype)
    query = randn(sum(query_lens), heads, head_dim, dtype=dtype)
    return query, cache, metadata_of(query_lens, cached, tables, DEVICE)
