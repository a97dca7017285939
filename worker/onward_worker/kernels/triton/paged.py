"""Attention over FlashInfer's paged layout: one kernel for prefill, append and decode.

A program takes one KV head, and a tile of rows: a few tokens of one sequence, each with all the
query heads that share that KV head. Keys come in tiles fixed by absolute position, dealt in turn
to the splits. The splits are then even at any length, and no launch needs to know a length.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from onward_worker.kernels.operands import AttentionMetadata
from onward_worker.kernels.ops import AttentionSpec
from onward_worker.kernels.triton.cache import PAGE
from onward_worker.kernels.triton.compiler import inline, kernel, pipeline_stages, program

MIN_TILE = 16
"""`tl.dot` takes no shorter side."""

KEYS_PER_SPLIT = 16384
"""Beyond this, one sequence would hold up a whole batch."""

LOG2_E = tl.constexpr(math.log2(math.e))

_NO_WINDOW = 2**30
_SEARCH_TILE = tl.constexpr(256)


class Tiling(NamedTuple):
    tokens: int
    rows: int
    keys: int
    dims: int
    max_splits: int

    def row_tiles(self, query: Tensor, metadata: AttentionMetadata) -> int:
        """Enough for each sequence to start a new one."""
        sequences = len(metadata.cu_seqlens_q) - 1
        return (len(query) + sequences * (self.tokens - 1)) // self.tokens


def choose_tiling(query: Tensor, cache: Tensor, rows: int, max_splits: int) -> Tiling:
    """Wide heads and float32 get fewer rows and keys, to fit registers and shared memory."""
    group = query.shape[1] // cache.shape[-2]
    dims = max(triton.next_power_of_2(query.shape[2]), MIN_TILE)
    keys = max(min(64, 32768 // (dims * query.itemsize**2)), MIN_TILE)
    rows = max(min(rows, 2 * keys), triton.next_power_of_2(group))
    return Tiling(rows // group, rows, keys, dims, max_splits)


def paged_attention(
    query: Tensor,
    cache: Tensor,
    metadata: AttentionMetadata,
    spec: AttentionSpec,
    tiling: Tiling,
    least_splits: int,
    long_splits: int = 1,
    log2_masses: Tensor | None = None,
) -> Tensor:
    """A sequence uses more than `least_splits`, up to `long_splits`, only if it is very long.

    With one split, it can fill `log2_masses` too.
    """
    splits = max(least_splits, long_splits)
    (tokens, heads, head_dim), kv_heads = query.shape, cache.shape[-2]
    out = query.new_empty(tokens, heads * head_dim)
    merged = tokens * heads if splits > 1 else 0
    partials = query.new_empty(merged, splits, head_dim, dtype=torch.float32)
    log_masses = query.new_empty(merged, splits, dtype=torch.float32)
    _attend[tiling.row_tiles(query, metadata), kv_heads, splits](
        query.contiguous(),
        cache,
        metadata.cu_seqlens_q,
        metadata.indptr,
        metadata.indices,
        metadata.last_page_len,
        out,
        partials,
        log_masses,
        log2_masses,
        spec.bias,
        0 if spec.bias is None else spec.bias.shape[1],
        len(metadata.cu_seqlens_q) - 1,
        min(spec.window or _NO_WINDOW, _NO_WINDOW) if spec.causal else _NO_WINDOW,
        least_splits,
        SPLIT_KEYS=KEYS_PER_SPLIT,
        SCALE=math.log2(math.e) * spec.scale_for(head_dim),
        CAUSAL=spec.causal,
        BLOCK_STRIDE=cache.stride(0),
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        HEAD_DIM=head_dim,
        TOKENS=tiling.tokens,
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        DIMS=tiling.dims,
        num_warps=8 if tiling.rows * tiling.dims > 8192 else 4,
        num_stages=pipeline_stages(3),
    )
    _merge[(merged,)](partials, log_masses, out, splits, head_dim, tiling.max_splits, tiling.dims)
    return out


@kernel
def _attend(
    query: tl.tensor,
    cache: tl.tensor,
    starts: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    last_page_len: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    whole_masses: tl.tensor,
    bias: tl.tensor,
    distances: int,
    sequences: int,
    window: int,
    least_splits: int,
    SPLIT_KEYS: tl.constexpr,
    SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    # Late tokens have the most keys, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    sequence = _find_sequence(starts, sequences, tile, TOKENS)
    start, stop = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    first_token = start + (tile - _first_tile(start, sequence, TOKENS)) * TOKENS
    if first_token >= stop:
        return
    end_token = tl.minimum(first_token + TOKENS, stop)
    first_page, end_page = tl.load(indptr + sequence), tl.load(indptr + sequence + 1)
    kv_len = (end_page - first_page - 1) * PAGE + tl.load(last_page_len + sequence)

    row, dim = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    token = first_token + row // GROUP
    live, position = token < end_token, (kv_len - stop + token)[:, None]
    head = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    first_key = tl.maximum(kv_len - stop + first_token - window + 1, 0)
    end_key = kv_len - stop + end_token if CAUSAL else kv_len
    used = tl.minimum(tl.maximum(tl.cdiv(end_key - first_key, SPLIT_KEYS), least_splits), splits)
    part = head * splits + split
    if split >= used:
        tl.store(log_masses + part, float("-inf"), live)
        return

    in_tile = live[:, None] & (dim < HEAD_DIM)
    queries = tl.load(query + head[:, None] * HEAD_DIM + dim, in_tile, other=0.0)
    first_key_tile = tl.cdiv(first_key // KEYS - split, used) * used + split
    # A finite peak, so that a tile which hides all its keys from a row leaves that row as it was.
    peak = tl.full([ROWS], -1e30, tl.float32)
    mass, total = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, DIMS], tl.float32)
    # From 0: after a start that depends on the search, Triton loads keys one element at a time.
    for turn in range(tl.cdiv(tl.cdiv(end_key, KEYS) - first_key_tile, used)):
        key = (first_key_tile + used * turn) * KEYS + tl.arange(0, KEYS)
        # Memory outside these keys may hold NaN, which a weight of zero would not hide.
        held = (key >= first_key) & (key < end_key)
        block = tl.load(indices + first_page + key // PAGE, held, other=0).to(tl.int64)
        within = (key[:, None] % PAGE * KV_HEADS + kv_head) * HEAD_DIM + dim
        at = cache + block[:, None] * BLOCK_STRIDE + within
        wanted = held[:, None] & (dim < HEAD_DIM)
        keys = tl.load(at, wanted, other=0.0)
        values = tl.load(at + PAGE * KV_HEADS * HEAD_DIM, wanted, other=0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        if bias is not None:
            middle = bias + (kv_head * GROUP + row % GROUP) * distances + distances // 2
            entries = middle[:, None] + key[None, :] - position
            scores += tl.load(entries, live[:, None] & held[None, :], other=0.0) * LOG2_E
        last = position if CAUSAL else kv_len - 1
        visible = (key[None, :] <= last) & (key[None, :] > position - window)
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        total *= decay[:, None]
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")

    total /= tl.where(mass == 0, 1.0, mass)[:, None]
    if splits == 1:
        tl.store(out + head[:, None] * HEAD_DIM + dim, total, in_tile)
        if whole_masses is not None:
            tl.store(whole_masses + head, peak + tl.log2(mass), live)
    else:
        tl.store(log_masses + part, peak + tl.log2(mass), live)
        tl.store(partials + part[:, None] * HEAD_DIM + dim, total, in_tile & (mass != 0)[:, None])


@inline
def _first_tile(start: tl.tensor, sequence: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """As if every earlier sequence had ended on a tile with one token."""
    return (start + sequence * (TOKENS - 1)) // TOKENS


@inline
def _find_sequence(
    starts: tl.tensor, sequences: tl.tensor, tile: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    """The last sequence that begins at this tile or before it."""
    begun = tl.zeros([_SEARCH_TILE], tl.int32)
    for first in range(0, sequences, _SEARCH_TILE):
        sequence = first + tl.arange(0, _SEARCH_TILE)
        start = tl.load(starts + sequence, sequence < sequences, other=0)
        before = (sequence < sequences) & (_first_tile(start, sequence, TOKENS) <= tile)
        begun += before.to(tl.int32)
    return tl.sum(begun) - 1


@kernel
def _merge(
    partials: tl.tensor,
    log_masses: tl.tensor,
    out: tl.tensor,
    splits: int,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Weighs one head's splits by their masses, whose logarithms are in base 2."""
    head, split, dim = program(0), tl.arange(0, SPLITS), tl.arange(0, DIMS)
    part = head * splits + split
    log_mass = tl.load(log_masses + part, split < splits, other=float("-inf"))
    written = (log_mass != float("-inf"))[:, None] & (dim < HEAD_DIM)[None, :]
    values = tl.load(partials + part[:, None] * HEAD_DIM + dim[None, :], written, other=0.0)
    weights = tl.exp2(log_mass - tl.max(log_mass))
    total = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * HEAD_DIM + dim, total, dim < HEAD_DIM)
