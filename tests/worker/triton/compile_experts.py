"""The expert kernels' part of compile_kernels.py, at the sizes of GLM-4.5."""

import torch

from onward_worker.kernels import triton as kernels
from onward_worker.kernels.operands import Shard, Weight
from onward_worker.kernels.ops import Routing
from onward_worker.kernels.triton.experts import multiply_experts

ROUTING = Routing(8, scale=2.5, sigmoid=True, groups=8, kept_groups=4)


def run_experts(x):
    logits = x.new_empty(len(x), 160, dtype=torch.float32)
    experts, shares = kernels.route(logits, logits.new_empty(160), ROUTING)
    routes = kernels.sort_routes(experts, experts.new_empty(160), Shard.of(160))
    inner = multiply_experts(x, Weight(x.new_empty(160, 1536, x.shape[1]), None, False), routes)
    rows = multiply_experts(inner, Weight(x.new_empty(160, x.shape[1], 1536), None, False), routes)
    kernels.combine_experts(rows, routes.places, shares, x)
