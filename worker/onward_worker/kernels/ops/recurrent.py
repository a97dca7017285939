"""Linear attention, whose state is a matrix for each head instead of pages."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from onward_protocol.arrays import ceil_div
from onward_worker.kernels.dispatch import Operation
from onward_worker.kernels.operands import (
    MAX_STATE_LAG,
    RECENT_TOKENS,
    AttentionMetadata,
    StateRows,
)

MAX_TAPS = RECENT_TOKENS - MAX_STATE_LAG
STRIP = 32
"""A matrix's columns do not affect each other, and kernels take this many at a time."""
UNIT_EPS = 1e-6
"""Added to the squared length of a query or a key."""
_CHUNK = 64


class DeltaShape(NamedTuple):
    """A token's inputs are queries, keys, values, each head's strength and step, and a gate."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def convolved(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.values

    @property
    def remembered(self) -> int:
        """All but the gate, which does not reach later tokens."""
        return self.convolved + 2 * self.value_heads

    @property
    def ring_start(self) -> int:
        """A state is each head's matrix, with room for whole strips, and then the recent inputs."""
        return self.value_heads * self.key_dim * ceil_div(self.value_dim, STRIP) * STRIP

    @property
    def state_floats(self) -> int:
        return self.ring_start + RECENT_TOKENS * self.remembered


@dataclass(frozen=True)
class DeltaRule:
    """A layer's parameters, in float32."""

    shape: DeltaShape
    convolution: Tensor
    """[taps, convolved], the oldest token's tap first."""
    decay_rates: Tensor
    step_bias: Tensor
    gain: Tensor
    eps: float


@Operation
def delta_rule(
    x: Tensor, states: Tensor, rule: DeltaRule, rows: StateRows, metadata: AttentionMetadata
) -> Tensor:
    """Linear attention by the gated delta rule, with its convolution before and its norm after.

    Each token decays its head's matrix, moves what the matrix answers to its key towards its value,
    and then reads the answer to its query. Returns [tokens, values].
    """
    shape, lens = rule.shape, metadata.host.query_lens.tolist()
    # The last row takes what the tokens that are replayed, and the padding, give.
    out = x.new_zeros(len(x) + 1, shape.value_heads, shape.value_dim, dtype=torch.float32)
    # Only long chunks go alone. So every decode step is the same work, which a graph can hold.
    long = [index for index, count in enumerate(lens) if MAX_STATE_LAG + count > _CHUNK]
    edges = sorted({0, len(lens), *long, *(index + 1 for index in long)})
    for group in itertools.starmap(slice, itertools.pairwise(edges)):
        if longest := max(lens[group]):
            _Sequences(x, states, rule, rows, metadata, group).run(longest, out)
    normed = functional.rms_norm(out[:-1], rule.gain.shape, rule.gain, rule.eps).flatten(1)
    return (normed * functional.silu(x[:, shape.remembered :].float())).to(x.dtype)


class _Sequences:
    """Some of a step's sequences side by side, each from the first token that its state lacks."""

    def __init__(
        self,
        x: Tensor,
        states: Tensor,
        rule: DeltaRule,
        rows: StateRows,
        metadata: AttentionMetadata,
        group: slice,
    ) -> None:
        shape, starts = rule.shape, metadata.cu_seqlens_q
        self._rule, self._x, self._ids = rule, x[:, : shape.remembered], rows.state_ids[group, None]
        self._held, self._settled = rows.held[group, None], rows.settled[group, None]
        self._end = metadata.cu_seqlens_kv.diff()[group, None]
        self._cached = self._end - starts.diff()[group, None]
        self._token_offset = starts[:-1][group, None] - self._cached
        matrices = states[:, : shape.values * shape.key_dim]
        self._matrices = matrices.view(-1, shape.value_heads, shape.key_dim, shape.value_dim)
        self._ring = states[:, shape.ring_start :].view(-1, RECENT_TOKENS, shape.remembered)

    def run(self, longest: int, out: Tensor) -> None:
        ids, span = self._ids[:, 0], MAX_STATE_LAG + longest
        matrices = kept = self._matrices[ids].where(self._held[..., None, None] > 0, 0)
        for start in range(0, span, _CHUNK):
            first, count = self._held + start, min(_CHUNK, span - start)
            positions = self._positions(first, count)
            query, key, value, strength, log_decay = self._prepare(first, count)
            answers, changes = _solve(matrices, query, key, value, strength, log_decay)
            is_new = (positions >= self._cached) & (positions < self._end)
            out[(positions + self._token_offset).where(is_new, -1)] = answers.transpose(1, 2)
            settles = (positions < self._settled)[:, None, :, None]
            settled = _advance(matrices, key, changes.where(settles, 0), log_decay * settles)
            kept = settled.where(settles[:, :, :1], kept)
            matrices = _advance(matrices, key, changes, log_decay)
        self._matrices[ids] = kept
        count = min(longest, RECENT_TOKENS)
        recent = self._positions(self._end - count, count)
        self._ring[self._ids, recent % RECENT_TOKENS] = self._inputs(recent)

    def _positions(self, first: Tensor, count: int) -> Tensor:
        return first + torch.arange(count, device=first.device)

    def _inputs(self, positions: Tensor) -> Tensor:
        """Zeros outside the sequence."""
        new = self._x[(positions + self._token_offset).clamp(0, len(self._x) - 1)]
        inputs = self._ring[self._ids, positions % RECENT_TOKENS]
        inputs = inputs.where((positions < self._cached)[..., None], new)
        return inputs.where(((positions >= 0) & (positions < self._end))[..., None], 0)

    def _prepare(self, first: Tensor, count: int) -> list[Tensor]:
        """Each is [sequences, value heads, tokens, its size]."""
        rule, shape = self._rule, self._rule.shape
        inputs = self._inputs(self._positions(first - shape.taps + 1, count + shape.taps - 1))
        windows = inputs[..., : shape.convolved].unfold(1, shape.taps, 1)
        mixed = functional.silu((windows * rule.convolution.T).sum(-1))
        pairs = torch.unflatten(mixed[..., : -shape.values], 2, (-1, shape.key_dim))
        pairs = pairs * (pairs.square().sum(3, keepdim=True) + UNIT_EPS).rsqrt()
        query, key = pairs.repeat_interleave(shape.value_heads // shape.key_heads, 2).chunk(2, 2)
        strength, step = inputs[:, -count:, shape.convolved :].chunk(2, 2)
        log_decay = -rule.decay_rates * functional.softplus(step + rule.step_bias)
        value = mixed[..., -shape.values :]
        parts = (query * shape.key_dim**-0.5, key, value, strength.sigmoid(), log_decay)
        return [p.reshape(len(first), count, shape.value_heads, -1).transpose(1, 2) for p in parts]


def _solve(
    matrices: Tensor, query: Tensor, key: Tensor, value: Tensor, strength: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """A chunk at once: each token's answer, and the row that it adds to the matrix by its key."""
    count = log_decay.shape[2]
    # Summed pair by pair: the difference of two long sums would lose a slow decay after a fast one.
    between = log_decay.expand(-1, -1, -1, count).tril(-1).cumsum(2).exp().tril()
    from_start = log_decay.cumsum(2).exp()
    changes = torch.linalg.solve_triangular(
        strength * between * (key @ key.mT),
        strength * (value - from_start * (key @ matrices)),
        upper=False,
        unitriangular=True,
    )
    return from_start * (query @ matrices) + (between * (query @ key.mT)) @ changes, changes


def _advance(matrices: Tensor, key: Tensor, changes: Tensor, log_decay: Tensor) -> Tensor:
    to_end = functional.pad(log_decay, (0, 0, 0, 1)).flip(2).cumsum(2).flip(2).exp()
    return to_end[:, :, :1] * matrices + (to_end[:, :, 1:] * key).mT @ changes
