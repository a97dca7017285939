"""The kernels of a mixture of experts."""

import pytest
import torch

from onward_worker.kernels import ops
from onward_worker.kernels import triton as kernels
from tests.worker.mixtures import Mixture, assert_routes, each_routing
from tests.worker.triton.device import DEVICE, each_dtype
from tests.worker.triton.test_generation import rows_alike  # noqa: F401

pytestmark = pytest.mark.triton


@each_routing
def test_route(count, routing):
    assert_routes(kernels, count, routing, DEVICE)


@each_dtype
@pytest.mark.usefixtures("rows_alike")
@pytest.mark.parametrize("tokens", [0, 1, 90])
def test_the_products(tokens, dtype):
    mixture = Mixture(tokens, 72, 40, device=DEVICE)
    mixture.x[1:2] = torch.nan
    weights = mixture.pack(ops.pack_weight, dtype)
    sums, tolerance = mixture.run(kernels, weights, dtype=dtype), 40 * torch.finfo(dtype).eps
    expected = mixture.expected()
    torch.testing.assert_close(sums.float(), expected, atol=tolerance, rtol=0, equal_nan=True)
    assert torch.equal(sums[-1:], mixture.run(kernels, weights, slice(-1, None), dtype))


def test_a_sort_of_several_chunks():
    experts = Mixture(700, 1, 1, device=DEVICE).experts
    routes = kernels.sort_routes(experts, experts.new_zeros(5))
    order = experts.flatten().argsort(stable=True)
    assert routes.places.flatten().tolist() == order.argsort().tolist()
    assert routes.tokens.flatten().tolist() == (order // 2).tolist()
    covered = [(e, first + i) for e, first, count in routes.tiles.tolist() for i in range(count)]
    assert covered == [(e, row) for row, e in enumerate(experts.flatten()[order].tolist())]
