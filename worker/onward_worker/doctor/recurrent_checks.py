"""Checks of the recurrent operations. A state is checked through the step that reads it."""

import functools

import numpy as np
import torch

from onward_worker.doctor.check import Check, Outcome, once
from onward_worker.doctor.inputs import Inputs
from onward_worker.doctor.peaks import Work
from onward_worker.kernels import ops
from onward_worker.kernels.operands import BLOCK_SIZE, StateRows
from onward_worker.kernels.ops import DeltaRule, DeltaShape

_SHAPE = DeltaShape(key_heads=8, value_heads=16, key_dim=128, value_dim=128, taps=4)


def _sigmoid_gate(given: Inputs) -> Outcome:
    x, opening = given.activations(2, given.sizes.tokens, given.sizes.width)
    return once(lambda: ops.sigmoid_gate(x, opening), copies=3)


def _delta_rule(given: Inputs, decode: bool) -> Outcome:
    """The first step leaves its last two tokens unsettled, and the second takes one back."""
    shape, heads = _SHAPE, _SHAPE.value_heads
    new = [1] * (given.sizes.sequences // 4) if decode else [given.sizes.tokens]
    gates = (given.floats(heads).exp() / 8, given.floats(heads), given.floats(shape.value_dim))
    rule = DeltaRule(shape, given.floats(shape.taps, shape.convolved), *gates, eps=1e-6)
    states = torch.full((1 + len(new), 2, shape.state_floats), torch.nan, device=given.device)[:, 1]

    def step(lens: list[int], cached: int, held: int, settled: int) -> Outcome:
        count, x = len(lens), given.activations(sum(lens), shape.remembered + shape.values)
        tables = np.zeros((count, 1 + (cached + max(lens)) // BLOCK_SIZE), np.int32)
        ids = given.tensor(np.arange(count, 0, -1))
        rows = StateRows(ids, given.tensor([held] * count), given.tensor([settled] * count))
        arguments = (x, states, rule, rows, given.metadata(lens, [cached] * count, tables))
        out, work = once(lambda: ops.delta_rule(*arguments))
        cells = shape.values * shape.key_dim
        return out, Work(
            work.run, x.nbytes + 2 * count * cells * states.itemsize, 7 * len(x) * cells
        )

    step([9] * len(new), cached=0, held=0, settled=7)
    return step(new, cached=8, held=7, settled=9)


CHECKS = (
    Check("sigmoid_gate", ("sigmoid_gate",), _sigmoid_gate),
    Check("delta_rule, decode", ("delta_rule",), functools.partial(_delta_rule, decode=True)),
    Check("delta_rule, prefill", ("delta_rule",), functools.partial(_delta_rule, decode=False)),
)
