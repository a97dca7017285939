"""The kernels of a mixture of experts."""

import numpy as np
import pytest
import torch

from onward_worker.kernels import ops, platforms
from onward_worker.kernels import triton as kernels
from onward_worker.kernels.operands import Shard
from tests.worker.agreement import all_logits
from tests.worker.batches import load
from tests.worker.moe import RandomExperts, assert_routes, each_routing, save_moe
from tests.worker.triton.device import DEVICE, ON_GPU, each_dtype
from tests.worker.triton.test_generation import INTERPRETED, rows_alike  # noqa: F401

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("rows_alike")]


@each_routing
def test_route(count, routing):
    assert_routes(kernels, count, routing, DEVICE)


@each_dtype
@pytest.mark.parametrize("tokens", [0, 1, 90])
def test_the_matmuls(tokens, dtype):
    moe = RandomExperts(tokens, 72, 40, device=DEVICE)
    moe.x[1:2] = torch.nan
    weights = moe.pack(ops.pack_weight, dtype)
    sums, tolerance = moe.run(kernels, weights, dtype=dtype), 40 * torch.finfo(dtype).eps
    expected = moe.expected()
    torch.testing.assert_close(sums.float(), expected, atol=tolerance, rtol=0, equal_nan=True)
    assert torch.equal(sums[-1:], moe.run(kernels, weights, slice(-1, None), dtype))


def test_ranks_that_hold_some_of_the_experts_add_up_to_the_whole():
    moe = RandomExperts(9, 72, 40, device=DEVICE)
    moe.x[1] = torch.nan
    sums = moe.run_on_ranks(kernels, ops.pack_weight, torch.float32)
    torch.testing.assert_close(sums, moe.expected(), equal_nan=True)


def test_a_sort_of_several_chunks():
    experts = RandomExperts(700, 1, 1, device=DEVICE).experts
    routes = kernels.sort_routes(experts, experts.new_zeros(5), Shard.of(5))
    order = experts.flatten().argsort(stable=True)
    assert routes.places.flatten().tolist() == order.argsort().tolist()
    assert routes.tokens.flatten().tolist() == (order // 2).tolist()
    covered = [(e, first + i) for e, first, count in routes.tiles.tolist() for i in range(count)]
    assert covered == [(e, row) for row, e in enumerate(experts.flatten()[order].tolist())]


def test_a_deterministic_model_gives_a_prompt_the_same_bits_in_any_batch(tmp_path, monkeypatch):
    sizes = {"vocab_size": 50, "num_hidden_layers": 1, "first_k_dense_replace": 0}
    folder, prompts = save_moe(tmp_path, "Glm4Moe", **sizes), [[5, 6, 7], [8, 9]]
    expected = all_logits(load(folder, device="portable", dtype="float32"), prompts)
    if not ON_GPU:
        monkeypatch.setattr(platforms, "PLATFORMS", (INTERPRETED,))
    runner = load(folder, device="auto", dtype="float32", deterministic=True, max_num_seqs=2)
    assert ops.expert_linear.kernel is kernels.expert_linear
    together = all_logits(runner, prompts)
    np.testing.assert_allclose(together, expected, atol=1e-4)
    np.testing.assert_array_equal(together[3:], all_logits(runner, prompts[1:]))
