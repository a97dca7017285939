"""Checks of the expert operations."""

import functools

import torch
from torch import Tensor

from onward_worker.doctor.check import Check, Outcome
from onward_worker.doctor.inputs import Inputs
from onward_worker.doctor.peaks import Work
from onward_worker.kernels import ops
from onward_worker.kernels.operands import Shard
from onward_worker.kernels.ops import Routing

_EXPERTS, _CHOICES = 16, 4


def _shuffled(given: Inputs, rows: int) -> Tensor:
    """The experts' numbers, in another order in each row."""
    return torch.rand(rows, _EXPERTS, device=given.device).argsort().int()


def _route(given: Inputs) -> Outcome:
    logits = torch.randn(given.sizes.tokens, _EXPERTS, device=given.device)
    correction = given.floats(_EXPERTS) / 16
    grouped = Routing(_CHOICES, scale=2.5, sigmoid=True, groups=4, kept_groups=2)
    routings = (Routing(_CHOICES, normalised=False), grouped)
    routes = [ops.route(logits, correction, routing) for routing in routings]
    shares = [torch.zeros_like(logits).scatter(1, r.experts.long(), r.shares) for r in routes]
    work = Work(lambda: ops.route(logits, correction, grouped), logits.nbytes)
    return torch.cat(shares, dim=1), work


def _experts(given: Inputs, decode: bool) -> Outcome:
    tokens, width = 1 if decode else given.sizes.tokens, given.sizes.width
    inner, x = width // 8, given.activations(tokens, width)
    gate_up = given.floats(_EXPERTS, 2 * inner, width) / 64
    down = given.floats(_EXPERTS, width, inner)
    weights = [ops.pack_weight(m, None, m is gate_up, given.dtype) for m in (gate_up, down)]
    experts = _shuffled(given, tokens)[:, :_CHOICES].contiguous()
    shares, load = given.floats(tokens, _CHOICES), given.ints(1, _EXPERTS)

    def run() -> Tensor:
        routes, rows = ops.sort_routes(experts, load, Shard.of(_EXPERTS)), x
        for weight in weights:
            rows = ops.expert_linear(rows, weight, routes)
        return ops.combine_experts(rows, routes.places, shares, x)

    result, chosen = run(), min(tokens * _CHOICES, _EXPERTS)
    size = sum(weight.matrix.nbytes for weight in weights) * chosen // _EXPERTS
    return result, Work(run, size, 6 * tokens * _CHOICES * inner * width)


def _spread_experts(given: Inputs) -> Outcome:
    """A rank with half of the places, one of which has a new expert. Each expert has two."""
    tokens, width, held = (
        given.sizes.tokens,
        given.sizes.width,
        Shard(2 * _EXPERTS, 5, 5 + _EXPERTS),
    )
    x, shares = given.activations(tokens, width), given.floats(tokens, _CHOICES)
    matrices = (given.floats(count, width // 8, width) for count in (_EXPERTS, 1))
    stack, incoming = (ops.pack_weight(m, None, False, given.dtype) for m in matrices)
    ops.replace_expert(stack, 3, incoming)
    experts, load = _shuffled(given, tokens)[:, :_CHOICES].contiguous(), given.ints(1, held.total)
    copies = torch.randperm(held.total, device=given.device).int().view(_EXPERTS, 2)

    def run() -> Tensor:
        routes = ops.sort_routes(ops.choose_copies(experts, copies), load, held)
        rows = ops.expert_linear(x, stack, routes)
        return ops.combine_experts(rows, routes.places, shares, None)

    return run(), Work(run, stack.matrix.nbytes, tokens * _CHOICES * width * width // 8)


_MIXTURE = ("pack_weight", "sort_routes", "expert_linear", "combine_experts")

CHECKS = (
    Check("route", ("route",), _route, tolerance=1e-5),
    Check("experts, decode", _MIXTURE, functools.partial(_experts, decode=True)),
    Check("experts, prefill", _MIXTURE, functools.partial(_experts, decode=False)),
    Check("experts, spread", (*_MIXTURE, "choose_copies", "replace_expert"), _spread_experts),
)
