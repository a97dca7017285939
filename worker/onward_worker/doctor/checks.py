"""One or more checks for each operation. Each runs twice: as the reference, and on the kernels.

Weights have formats of a platform's own, so what packs them is checked through what reads them.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from onward_protocol.arrays import ceil_div
from onward_protocol.sampling import MAX_LOGPROBS, SAMPLE
from onward_worker.doctor.cache_checks import ATTENTION_CHECKS, RECURRENT_CHECKS
from onward_worker.doctor.harness import Check, Outcome, RandomOperands, Work, once
from onward_worker.doctor.quantized_checks import QUANTIZED_CHECKS
from onward_worker.kernels import ops
from onward_worker.kernels.operands import Activation, SamplingRows, Shard
from onward_worker.kernels.ops import Routing

_STREAMED_BYTES = 256 << 20
"""A decode step reads far more weights than a cache holds."""
_EXPERTS, _CHOICES = 16, 4


def _store_tokens(given: RandomOperands) -> Outcome:
    count = given.sizes.tokens
    table, tokens = given.ints(100, 4, count), given.ints(100, count) - 1
    cells = given.tensor(np.arange(count) * 3)
    work = Work(lambda: ops.store_tokens(table, cells, tokens), 3 * tokens.nbytes)
    work.run()
    return table, work


def _remove_padding(given: RandomOperands) -> Outcome:
    packing = given.packing()
    table = given.ints(100, len(packing.slots), given.sizes.tokens)
    return once(lambda: ops.remove_padding(table, packing), copies=3)


def _rebuild_padding(given: RandomOperands) -> Outcome:
    packing, hidden = given.packing(), given.activations(given.sizes.tokens, given.sizes.width)
    return once(lambda: ops.rebuild_padding(hidden, packing), copies=2)


def _embed(given: RandomOperands) -> Outcome:
    matrix = given.floats(given.sizes.tokens, given.sizes.width)
    table = ops.pack_weight(matrix, None, False, given.dtype)
    token_ids = given.ints(len(matrix), given.sizes.tokens)
    rows, work = once(lambda: ops.embed(table, token_ids), copies=1.5)
    return torch.cat([rows, ops.embed(table, token_ids, 3.0)]), work


def _add_rms_norm(given: RandomOperands) -> Outcome:
    shape = (given.sizes.tokens, given.sizes.width)
    update, residual = given.activations(*shape), given.floats(*shape)
    weight = given.floats(given.sizes.width)
    normed, work = once(lambda: ops.add_rms_norm(update, residual, weight, 1e-5, given.dtype))
    scaled = ops.add_rms_norm(update, residual, weight, 1e-5, given.dtype, 0.25)
    size = 2 * (residual.nbytes + update.nbytes)
    return torch.cat([normed, scaled, residual]), work._replace(bytes=size)


def _add_layer_norm(given: RandomOperands) -> Outcome:
    shape = (given.sizes.tokens, given.sizes.width)
    update, residual = given.activations(*shape), given.floats(*shape) + 1
    gains = (given.floats(given.sizes.width), given.floats(given.sizes.width))
    normed, work = once(lambda: ops.add_layer_norm(update, residual, *gains, 1e-5, given.dtype))
    replaced = residual.clone()
    ops.add_layer_norm(None, replaced, *gains, 1e-5, given.dtype, replaces=True)
    size = 2 * (residual.nbytes + update.nbytes)
    return torch.cat([normed, residual, replaced]), work._replace(bytes=size)


def _place_rows(given: RandomOperands) -> Outcome:
    residual, rows = given.floats(2, given.sizes.tokens, given.sizes.width)
    indices = given.tensor(np.arange(1, len(rows), 2))
    work = Work(lambda: ops.place_rows(residual, indices, rows), rows.nbytes)
    work.run()
    return residual, work


def _gather_angles(given: RandomOperands) -> Outcome:
    tokens, head_dim = given.sizes.tokens, given.sizes.head_dim
    table, axes = given.floats(200, head_dim), given.ints(3, head_dim)
    places = (given.ints(100, tokens), given.ints(100, 3 * tokens))
    plain, work = once(lambda: ops.gather_angles(table, *places), copies=2)
    return torch.cat([plain, ops.gather_angles(table, *places, axes)]), work


def _swiglu(given: RandomOperands) -> Outcome:
    both = given.activations(given.sizes.tokens, 2 * given.sizes.inner)
    return once(lambda: ops.swiglu(both), copies=3)


def _linear(given: RandomOperands, decode: bool) -> Outcome:
    sizes = given.sizes
    x = given.activations(1 if decode else sizes.tokens, sizes.width)
    matrix, bias = given.floats(2 * sizes.inner, sizes.width) / 64, given.floats(2 * sizes.inner)
    weights = [ops.pack_weight(matrix, bias, True, given.dtype)]
    while decode and len(weights) * weights[0].matrix.nbytes < _STREAMED_BYTES:
        weights.append(ops.pack_weight(matrix.clone(), bias, True, given.dtype))
    size, terms = len(weights) * weights[0].matrix.nbytes, len(weights) * len(x) * matrix.numel()
    work = Work(lambda: [ops.linear(x, weight) for weight in weights], size, 2 * terms)
    return ops.linear(x, weights[0]), work


def _activations(given: RandomOperands) -> Outcome:
    x, results = given.activations(16, given.sizes.width), []
    matrix = given.floats(256, given.sizes.width) / 32
    for gated, activation in itertools.product((False, True), Activation):
        weight = ops.pack_weight(matrix, None, gated, given.dtype, activation=activation)
        result, work = once(functools.partial(ops.linear, x, weight))
        results.append(result[:, :128])
    return torch.cat(results), work


def _mask_logits(given: RandomOperands) -> Outcome:
    count, vocab = given.sizes.sequences, given.sizes.vocab - 5
    logits, rows = given.floats(count, vocab), given.tensor(np.arange(1, count, 2))
    masks = given.ints(1 << 30, len(rows), ceil_div(vocab, 32)) * 5
    work = Work(lambda: ops.mask_logits(logits, rows, masks), logits.nbytes)
    work.run()
    return logits.clamp(min=-100), work


def _sample(given: RandomOperands) -> Outcome:
    count = given.sizes.sequences
    logits = given.activations(count, given.sizes.vocab) * 4

    def cycle(values: Sequence[float], dtype: torch.dtype) -> Tensor:
        return given.tensor(np.resize(values, count), dtype)

    rows = SamplingRows(
        targets=cycle([SAMPLE] * 10 + [5], torch.int32),
        temperature=cycle([0, 0.7, 1, 1.5], torch.float32),
        top_k=cycle([0, 40, 0], torch.int32),
        top_p=cycle([1, 0.9, 0.5, 1, 0.95], torch.float32),
        min_p=cycle([0] * 6 + [0.05], torch.float32),
        seed=given.ints(1 << 30, count).long() * -(1 << 20),
        row_positions=given.ints(given.sizes.context, count),
        num_logprobs=cycle([0], torch.int32),
    )
    tokens, work = once(lambda: ops.sample(logits, rows))
    return tokens, work._replace(bytes=logits.nbytes)


def _logprobs(given: RandomOperands) -> Outcome:
    count, vocab = given.sizes.sequences, given.sizes.vocab
    logits, tokens = given.activations(count, vocab), given.ints(vocab, count)
    wanted = given.ints(MAX_LOGPROBS, count) + 1
    chosen, top_tokens, top_logprobs, ranks = ops.logprobs(logits, tokens, wanted)
    # Tokens are compared by their logits, since ties may come in either order.
    top_logits = logits.gather(1, top_tokens.long()).float()
    work = Work(lambda: ops.logprobs(logits, tokens, wanted), logits.nbytes)
    return torch.cat(
        [chosen[:, None], top_logprobs, top_logits, ranks[:, None] / vocab], dim=1
    ), work


def _shuffled(given: RandomOperands, rows: int) -> Tensor:
    """The experts' numbers, in another order in each row."""
    return torch.rand(rows, _EXPERTS, device=given.device).argsort().int()


def _route(given: RandomOperands) -> Outcome:
    logits = torch.randn(given.sizes.tokens, _EXPERTS, device=given.device)
    correction = given.floats(_EXPERTS) / 16
    grouped = Routing(_CHOICES, scale=2.5, sigmoid=True, groups=4, kept_groups=2)
    routings = (Routing(_CHOICES, normalised=False), grouped)
    routes = [ops.route(logits, correction, routing) for routing in routings]
    shares = [torch.zeros_like(logits).scatter(1, r.experts.long(), r.shares) for r in routes]
    work = Work(lambda: ops.route(logits, correction, grouped), logits.nbytes)
    return torch.cat(shares, dim=1), work


def _experts(given: RandomOperands, decode: bool) -> Outcome:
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


def _spread_experts(given: RandomOperands) -> Outcome:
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
_LINEAR = ("pack_weight", "linear")

CHECKS = (
    Check("store_tokens", ("store_tokens",), _store_tokens, tolerance=0),
    Check("remove_padding", ("remove_padding",), _remove_padding, tolerance=0),
    Check("rebuild_padding", ("rebuild_padding",), _rebuild_padding, tolerance=1e-6),
    Check("embed", ("embed",), _embed),
    Check("add_rms_norm", ("add_rms_norm",), _add_rms_norm),
    Check("add_layer_norm", ("add_layer_norm",), _add_layer_norm),
    Check("place_rows", ("place_rows",), _place_rows, tolerance=0),
    Check("gather_angles", ("gather_angles",), _gather_angles, tolerance=0),
    Check("swiglu", ("swiglu",), _swiglu),
    Check("linear, decode", _LINEAR, functools.partial(_linear, decode=True)),
    Check("linear, prefill", _LINEAR, functools.partial(_linear, decode=False)),
    Check("linear, activated", _LINEAR, _activations),
    *ATTENTION_CHECKS,
    Check("mask_logits", ("mask_logits",), _mask_logits, tolerance=0),
    # Rounding may tip a near tie in one row.
    Check("sample", ("sample",), _sample, tolerance=1 / 32),
    Check("logprobs", ("logprobs",), _logprobs, tolerance=1e-4),
    Check("route", ("route",), _route, tolerance=1e-5),
    Check("experts, decode", _MIXTURE, functools.partial(_experts, decode=True)),
    Check("experts, prefill", _MIXTURE, functools.partial(_experts, decode=False)),
    Check("experts, spread", (*_MIXTURE, "choose_copies", "replace_expert"), _spread_experts),
    *RECURRENT_CHECKS,
    *QUANTIZED_CHECKS,
)
