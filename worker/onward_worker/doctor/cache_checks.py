"""Checks of the operations on the KV cache and on recurrent states.

Both have formats of a platform's own, so what writes them is checked through what reads them.
"""

import functools

import numpy as np
import torch

from onward_protocol.arrays import ceil_div
from onward_worker.doctor.harness import Check, Outcome, RandomOperands, Work, once
from onward_worker.kernels import ops
from onward_worker.kernels.operands import BLOCK_SIZE, StateRows
from onward_worker.kernels.ops import (
    AttentionSpec,
    DeltaRule,
    DeltaShape,
    HeadNorms,
    KVCacheGroupSpec,
)
from onward_worker.layers.rope import RopeConfig, cos_sin_table

_CAUSAL = AttentionSpec()
_SHAPE = DeltaShape(key_heads=8, value_heads=16, key_dim=128, value_dim=128, taps=4)


class _Cached:
    """Sequences of these lengths, written to scattered blocks of a cache's second layer."""

    def __init__(
        self,
        given: RandomOperands,
        lens: list[int],
        rotated: float = 1,
        norms: HeadNorms | None = None,
    ) -> None:
        """`rotated` is a share of each head."""
        sizes, pages = given.sizes, ceil_div(max(lens), BLOCK_SIZE)
        self.tables = 1 + np.random.default_rng(0).permutation(len(lens) * pages).reshape(-1, pages)
        shape = KVCacheGroupSpec(sizes.kv_heads, sizes.head_dim, given.dtype, layers=2)
        self.cache = ops.allocate_cache(shape, 1 + 2 * self.tables.size, given.device)
        self.token_bytes = self.cache[0, 1].nbytes // BLOCK_SIZE
        qkv = given.activations(sum(lens), (sizes.heads + 2 * sizes.kv_heads) * sizes.head_dim)
        metadata = given.metadata(lens, [0] * len(lens), self.tables)
        cos_sin = None
        if width := int(sizes.head_dim * rotated):
            table = cos_sin_table(RopeConfig.model_validate({}), width, max(lens))
            cos_sin = table.to(given.device)[metadata.positions]
        head_dim = None if rotated == 1 else sizes.head_dim
        arguments = (qkv, cos_sin, self.cache[:, 1], metadata, head_dim, norms)
        self.write = Work(lambda: ops.rotate_and_cache(*arguments), 2 * qkv.nbytes)
        self._given, self._lens, self.query = given, lens, ops.rotate_and_cache(*arguments)

    def attend(self, new: list[int], tables: np.ndarray, spec: AttentionSpec = _CAUSAL) -> Outcome:
        """From each sequence's last `new` tokens."""
        cached = [length - count for length, count in zip(self._lens, new, strict=True)]
        sequences = self.query.split(self._lens)  # type: ignore[no-untyped-call]
        query = torch.cat([tokens[start:] for tokens, start in zip(sequences, cached, strict=True)])
        metadata, layer = self._given.metadata(new, cached, tables), self.cache[:, 1]
        output, work = once(lambda: ops.attention(query, layer, metadata, spec), copies=2)
        pairs = sum(n * start + n * (n + 1) // 2 for n, start in zip(new, cached, strict=True))
        size = work.bytes + sum(self._lens) * self.token_bytes
        return output, Work(work.run, size, 4 * pairs * output.shape[1])


def _rotate_and_cache(given: RandomOperands) -> Outcome:
    cached = _Cached(given, [given.sizes.tokens])
    return cached.query, cached.write


def _attention(given: RandomOperands, kind: str) -> Outcome:
    tokens, sequences, context = given.sizes[:3]
    lens, new = {
        "prefill": ([tokens], [tokens]),
        "mixed": ([tokens, 65, 32, 7], [tokens // 2 + 1, 1, 5, 7]),
        "decode": ([context - index for index in range(sequences)], [1] * sequences),
    }[kind]
    cached = _Cached(given, lens)
    return cached.attend(new, cached.tables)


def _options(given: RandomOperands) -> Outcome:
    """Norms on the heads, RoPE on part of each, a window and a scale."""
    query, key = 1 + given.floats(2, given.sizes.head_dim) / 8
    cached = _Cached(given, [150, 65, 7], rotated=0.25, norms=HeadNorms(query, key, 1e-6))
    return cached.attend([70, 1, 7], cached.tables, AttentionSpec(window=100, scale=0.07))


def _encoder(given: RandomOperands) -> Outcome:
    lens = [150, 65, 1, 7]
    cached = _Cached(given, lens, rotated=0)
    return cached.attend(lens, cached.tables, AttentionSpec(causal=False))


def _biased(given: RandomOperands) -> Outcome:
    lens = [150, 65, 1, 7]
    cached, bias = _Cached(given, lens, rotated=0), given.floats(given.sizes.heads, 301)
    operands = (cached.query, cached.cache[:, 1], given.metadata(lens, [0] * 4, cached.tables))
    spec = AttentionSpec(scale=0.1, bias=bias)
    return once(lambda: ops.shared_attention(*operands, spec).output, copies=2)


def _beams(given: RandomOperands) -> Outcome:
    """Two prompts. The tokens of a third sequence stand for those that their beams have written."""
    lens, beams = [given.sizes.context, 3, 130], [128, 2, 0]
    cached, bias = _Cached(given, lens), given.floats(given.sizes.heads, 9)
    own = np.random.default_rng(0).integers(130, size=(130, 4))
    slots = cached.tables[2, own // BLOCK_SIZE] * BLOCK_SIZE + own % BLOCK_SIZE
    slots[::2, 2:] = ops.NO_SLOT
    prompts = given.metadata(beams, [lens[0] - 128, 1, 130], cached.tables)
    query, layer, lineage = cached.query[-130:], cached.cache[:, 1], given.tensor(slots)
    merged, work = once(
        lambda: ops.beam_attention(
            query, layer, lineage, ops.shared_attention(query, layer, prompts, _CAUSAL), _CAUSAL
        )
    )
    alone = ops.beam_attention(query, layer, lineage, None, AttentionSpec(scale=0.1, bias=bias))
    return torch.cat([merged, alone]), work._replace(operations=4 * lens[0] * merged[:128].numel())


def _copy_blocks(given: RandomOperands) -> Outcome:
    cached = _Cached(given, [given.sizes.tokens])
    copies = cached.tables + cached.tables.size
    sources, destinations = given.tensor(cached.tables[0]), given.tensor(copies[0])
    size = 2 * len(sources) * cached.cache[0].nbytes
    work = Work(lambda: ops.copy_blocks(cached.cache, sources, destinations), size)
    work.run()
    return cached.attend([1], copies)[0], work


_WRITE = ("allocate_cache", "rotate_and_cache")
_READ = (*_WRITE, "attention")

ATTENTION_CHECKS = (
    Check("rotate_and_cache", _WRITE, _rotate_and_cache),
    *(
        Check(f"attention, {kind}", _READ, functools.partial(_attention, kind=kind))
        for kind in ("prefill", "mixed", "decode")
    ),
    Check("attention, options", _READ, _options),
    Check("attention, encoder", _READ, _encoder),
    Check("attention, biased", (*_WRITE, "shared_attention"), _biased),
    Check("attention, beams", (*_WRITE, "shared_attention", "beam_attention"), _beams),
    Check("copy_blocks", (*_READ, "copy_blocks"), _copy_blocks),
)


def _sigmoid_gate(given: RandomOperands) -> Outcome:
    x, opening = given.activations(2, given.sizes.tokens, given.sizes.width)
    return once(lambda: ops.sigmoid_gate(x, opening), copies=3)


def _delta_rule(given: RandomOperands, decode: bool) -> Outcome:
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


RECURRENT_CHECKS = (
    Check("sigmoid_gate", ("sigmoid_gate",), _sigmoid_gate),
    Check("delta_rule, decode", ("delta_rule",), functools.partial(_delta_rule, decode=True)),
    Check("delta_rule, prefill", ("delta_rule",), functools.partial(_delta_rule, decode=False)),
)
