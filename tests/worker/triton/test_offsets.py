"""Offsets past 2**31 elements. On a CPU, the memory that nothing touches is never mapped."""

import pytest
import torch

from onward_worker.kernels import ops
from onward_worker.kernels import triton as kernels
from onward_worker.kernels.operands import BLOCK_SIZE, Weight
from onward_worker.kernels.ops import AttentionSpec, KVCacheGroupSpec
from tests.worker.batches import metadata_of, packing_of
from tests.worker.triton.device import DEVICE, assert_close, indices, randn

pytestmark = pytest.mark.triton


@pytest.mark.parametrize("new", [1, 5])
def test_a_block_far_into_the_cache_is_written_copied_and_read(new):
    shape = KVCacheGroupSpec(layers=2, kv_heads=1, head_dim=16, dtype=torch.float16)
    far = 2**31 // (2 * 2 * BLOCK_SIZE * 16) + 1
    qkv, cos_sin = randn(6, 4 * 16, dtype=torch.float16), randn(6, 16)

    def run(module, written, read):
        cache = ops.allocate_cache(shape, read + 1, torch.device(DEVICE))
        prompt = metadata_of([6], [0], [[written]], DEVICE)
        query = module.rotate_and_cache(qkv, cos_sin, cache[:, 1], prompt)
        module.copy_blocks(cache, indices([written]), indices([read]))
        step = metadata_of([new], [6 - new], [[read]], DEVICE)
        return module.attention(query[-new:], cache[:, 1], step, AttentionSpec())

    assert_close(run(kernels, far, far + 1), run(ops, 1, 2))


def test_rows_far_into_a_matrix_are_gathered():
    width = 2**15
    rows = 2**31 // width + 2
    matrix = torch.empty(rows, width, dtype=torch.float16, device=DEVICE)
    matrix[-1] = randn(width)
    assert torch.equal(
        kernels.embed(Weight(matrix, None, False), indices([rows - 1])), matrix[-1:].float()
    )
    packing = packing_of([rows], [1], device=DEVICE)
    assert torch.equal(kernels.rebuild_padding(matrix, packing), matrix[-1:])
