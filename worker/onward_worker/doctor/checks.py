"""One or more checks for each operation. Each runs twice: as the reference, and on the kernels.

Weights and the KV cache have formats of a platform's own, so what writes them is checked through
what reads them.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from onward_protocol.arrays import ceil_div
from onward_protocol.sampling import MAX_LOGPROBS, SAMPLE
from onward_worker.doctor import attention_checks, expert_checks, recurrent_checks
from onward_worker.doctor.check import Check, Outcome, once
from onward_worker.doctor.inputs import Inputs
from onward_worker.doctor.peaks import Work
from onward_worker.kernels import ops
from onward_worker.kernels.operands import Activation, SamplingRows

_STREAMED_BYTES = 256 << 20
"""A decode step reads far more weights than a cache holds."""


def _store_tokens(given: Inputs) -> Outcome:
    count = given.sizes.tokens
    table, tokens = given.ints(100, 4, count), given.ints(100, count) - 1
    cells = given.tensor(np.arange(count) * 3)
    work = Work(lambda: ops.store_tokens(table, cells, tokens), 3 * tokens.nbytes)
    work.run()
    return table, work


def _remove_padding(given: Inputs) -> Outcome:
    packing = given.packing()
    table = given.ints(100, len(packing.slots), given.sizes.tokens)
    return once(lambda: ops.remove_padding(table, packing), copies=3)


def _rebuild_padding(given: Inputs) -> Outcome:
    packing, hidden = given.packing(), given.activations(given.sizes.tokens, given.sizes.width)
    return once(lambda: ops.rebuild_padding(hidden, packing), copies=2)


def _embed(given: Inputs) -> Outcome:
    matrix = given.floats(given.sizes.tokens, given.sizes.width)
    table = ops.pack_weight(matrix, None, False, given.dtype)
    token_ids = given.ints(len(matrix), given.sizes.tokens)
    rows, work = once(lambda: ops.embed(table, token_ids), copies=1.5)
    return torch.cat([rows, ops.embed(table, token_ids, 3.0)]), work


def _add_rms_norm(given: Inputs) -> Outcome:
    shape = (given.sizes.tokens, given.sizes.width)
    update, residual = given.activations(*shape), given.floats(*shape)
    weight = given.floats(given.sizes.width)
    normed, work = once(lambda: ops.add_rms_norm(update, residual, weight, 1e-5, given.dtype))
    scaled = ops.add_rms_norm(update, residual, weight, 1e-5, given.dtype, 0.25)
    size = 2 * (residual.nbytes + update.nbytes)
    return torch.cat([normed, scaled, residual]), work._replace(bytes=size)


def _add_layer_norm(given: Inputs) -> Outcome:
    shape = (given.sizes.tokens, given.sizes.width)
    update, residual = given.activations(*shape), given.floats(*shape) + 1
    gains = (given.floats(given.sizes.width), given.floats(given.sizes.width))
    normed, work = once(lambda: ops.add_layer_norm(update, residual, *gains, 1e-5, given.dtype))
    replaced = residual.clone()
    ops.add_layer_norm(None, replaced, *gains, 1e-5, given.dtype, replaces=True)
    size = 2 * (residual.nbytes + update.nbytes)
    return torch.cat([normed, residual, replaced]), work._replace(bytes=size)


def _place_rows(given: Inputs) -> Outcome:
    residual, rows = given.floats(2, given.sizes.tokens, given.sizes.width)
    indices = given.tensor(np.arange(1, len(rows), 2))
    work = Work(lambda: ops.place_rows(residual, indices, rows), rows.nbytes)
    work.run()
    return residual, work


def _gather_angles(given: Inputs) -> Outcome:
    tokens, head_dim = given.sizes.tokens, given.sizes.head_dim
    table, axes = given.floats(200, head_dim), given.ints(3, head_dim)
    places = (given.ints(100, tokens), given.ints(100, 3 * tokens))
    plain, work = once(lambda: ops.gather_angles(table, *places), copies=2)
    return torch.cat([plain, ops.gather_angles(table, *places, axes)]), work


def _swiglu(given: Inputs) -> Outcome:
    both = given.activations(given.sizes.tokens, 2 * given.sizes.inner)
    return once(lambda: ops.swiglu(both), copies=3)


def _linear(given: Inputs, decode: bool) -> Outcome:
    sizes = given.sizes
    x = given.activations(1 if decode else sizes.tokens, sizes.width)
    matrix, bias = given.floats(2 * sizes.inner, sizes.width) / 64, given.floats(2 * sizes.inner)
    weights = [ops.pack_weight(matrix, bias, True, given.dtype)]
    while decode and len(weights) * weights[0].matrix.nbytes < _STREAMED_BYTES:
        weights.append(ops.pack_weight(matrix.clone(), bias, True, given.dtype))
    size, products = len(weights) * weights[0].matrix.nbytes, len(weights) * len(x) * matrix.numel()
    work = Work(lambda: [ops.linear(x, weight) for weight in weights], size, 2 * products)
    return ops.linear(x, weights[0]), work


def _activations(given: Inputs) -> Outcome:
    x, results = given.activations(16, given.sizes.width), []
    matrix = given.floats(256, given.sizes.width) / 32
    for gated, activation in itertools.product((False, True), Activation):
        weight = ops.pack_weight(matrix, None, gated, given.dtype, activation=activation)
        result, work = once(functools.partial(ops.linear, x, weight))
        results.append(result[:, :128])
    return torch.cat(results), work


def _mask_logits(given: Inputs) -> Outcome:
    count, vocab = given.sizes.sequences, given.sizes.vocab - 5
    logits, rows = given.floats(count, vocab), given.tensor(np.arange(1, count, 2))
    masks = given.ints(1 << 30, len(rows), ceil_div(vocab, 32)) * 5
    work = Work(lambda: ops.mask_logits(logits, rows, masks), logits.nbytes)
    work.run()
    return logits.clamp(min=-100), work


def _sample(given: Inputs) -> Outcome:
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


def _logprobs(given: Inputs) -> Outcome:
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


_PRODUCT = ("pack_weight", "linear")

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
    Check("linear, decode", _PRODUCT, functools.partial(_linear, decode=True)),
    Check("linear, prefill", _PRODUCT, functools.partial(_linear, decode=False)),
    Check("linear, activated", _PRODUCT, _activations),
    *attention_checks.CHECKS,
    Check("mask_logits", ("mask_logits",), _mask_logits, tolerance=0),
    # Rounding may tip a near tie in one row.
    Check("sample", ("sample",), _sample, tolerance=1 / 32),
    Check("logprobs", ("logprobs",), _logprobs, tolerance=1e-4),
    *expert_checks.CHECKS,
    *recurrent_checks.CHECKS,
)
