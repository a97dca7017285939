"""Logprobs: each chunk's mass and best tokens, then the row's. Other rows only get zeros."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onward_protocol.sampling import MAX_LOGPROBS
from onward_worker.kernels.operands import RowLogprobs
from onward_worker.kernels.triton.chunks import CHUNK, WARPS, Chunks, load_chunk, load_results
from onward_worker.kernels.triton.compiler import inline, kernel, program

_MAX_LOGPROBS = tl.constexpr(MAX_LOGPROBS)
_RANKS = tl.constexpr(triton.next_power_of_2(MAX_LOGPROBS))


def logprobs(logits: Tensor, tokens: Tensor, num_logprobs: Tensor) -> RowLogprobs:
    logits, chunks, rows = logits.contiguous(), Chunks(logits), len(logits)
    peaks, masses, likelier = chunks.results(), chunks.results(), chunks.results(1, torch.int32)
    best_logits, best_tokens = (
        chunks.results(_RANKS.value, dtype) for dtype in (torch.float32, torch.int32)
    )
    result = RowLogprobs(
        peaks.new_empty(rows),
        best_tokens.new_empty(rows, MAX_LOGPROBS),
        peaks.new_empty(rows, MAX_LOGPROBS),
        likelier.new_empty(rows),
    )
    operands = (logits, tokens, num_logprobs, peaks, masses, likelier, best_logits, best_tokens)
    _score_chunks[chunks.grid](*operands, **chunks.sizes, num_warps=WARPS)
    _score_row[(rows,)](*operands, *result, **chunks.sizes)
    return result


@kernel
def _score_chunks(
    logits: tl.tensor,
    tokens: tl.tensor,
    num_logprobs: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    likelier: tl.tensor,
    best_logits: tl.tensor,
    best_tokens: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    wanted = _wanted(tokens, num_logprobs, VOCAB)
    if wanted < 0:
        return
    own = _own_logit(logits, tokens, VOCAB)
    for chunk in range(tl.program_id(1), tl.cdiv(VOCAB, CHUNK), tl.num_programs(1)):
        _, x = load_chunk(logits, chunk, VOCAB)
        at, peak = program(0) * CHUNKS + chunk, tl.max(x)
        tl.store(peaks + at, peak)
        tl.store(masses + at, tl.sum(tl.exp(x - peak)))
        tl.store(likelier + at, tl.sum((x > own).to(tl.int32)))
        values, places = _largest(x, wanted)
        tl.store(best_logits + at * _RANKS + tl.arange(0, _RANKS), values)
        tl.store(best_tokens + at * _RANKS + tl.arange(0, _RANKS), places + chunk * CHUNK)


@kernel
def _score_row(
    logits: tl.tensor,
    tokens: tl.tensor,
    num_logprobs: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    likelier: tl.tensor,
    best_logits: tl.tensor,
    best_tokens: tl.tensor,
    chosen: tl.tensor,
    top_tokens: tl.tensor,
    top_logprobs: tl.tensor,
    ranks: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, rank, wanted = program(0), tl.arange(0, _RANKS), _wanted(tokens, num_logprobs, VOCAB)
    own, ids, values = 0.0, tl.zeros([_RANKS], tl.int32), tl.zeros([_RANKS], tl.float32)
    own_rank = 0
    if wanted >= 0:
        own_rank = 1 + tl.sum(load_results(likelier, 0, VOCAB, CHUNKS))
        chunk_peaks = load_results(peaks, float("-inf"), VOCAB, CHUNKS)
        peak = tl.max(chunk_peaks)
        chunk_masses = load_results(masses, 0.0, VOCAB, CHUNKS) * tl.exp(chunk_peaks - peak)
        log_mass = tl.log(tl.sum(chunk_masses))
        own = _own_logit(logits, tokens, VOCAB) - peak - log_mass

        first, place = row * CHUNKS * _RANKS, tl.arange(0, CHUNKS * _RANKS)
        written = place // _RANKS * CHUNK < VOCAB
        candidates = tl.load(best_logits + first + place, written, other=float("-inf"))
        values, places = _largest(candidates, wanted)
        values = tl.where(rank < wanted, values - peak - log_mass, 0.0)
        ids = tl.load(best_tokens + first + places, rank < wanted, other=0)
    tl.store(chosen + row, own)
    tl.store(ranks + row, own_rank)
    tl.store(top_tokens + row * _MAX_LOGPROBS + rank, ids, rank < _MAX_LOGPROBS)
    tl.store(top_logprobs + row * _MAX_LOGPROBS + rank, values, rank < _MAX_LOGPROBS)


@inline
def _own_logit(logits: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(logits + program(0) * VOCAB + tl.load(tokens + program(0))).to(tl.float32)


@inline
def _wanted(tokens: tl.tensor, num_logprobs: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """How many alternatives this row gets. Negative if it gets no logprobs at all."""
    wanted = tl.minimum(tl.load(num_logprobs + program(0)), VOCAB)
    return tl.where(tl.load(tokens + program(0)) < 0, -1, wanted)


@inline
def _largest(x: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The `count` largest values, then -inf, and their places. The earlier of equals is first."""
    ranks = tl.arange(0, _RANKS)
    values, places = tl.full([_RANKS], float("-inf"), tl.float32), tl.zeros([_RANKS], tl.int32)
    for rank in range(count):
        value, place = tl.max(x, 0, return_indices=True)
        x = tl.where(tl.arange(0, x.shape[0]) == place, float("-inf"), x)
        values = tl.where(ranks == rank, value, values)
        places = tl.where(ranks == rank, place, places)
    return values, places
