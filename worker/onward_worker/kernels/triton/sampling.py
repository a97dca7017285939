"""Sampling without a sort.

Top-k and top-p each keep the logits at or above a cutoff. Logits have keys, integers in the same
order, and each round fixes four more bits of the cutoff's key by tallying what each of the sixteen
choices would keep. Every launch happens whatever the rows ask for, and skips the rows that do not
need it, so one graph serves them all.
"""

import torch
import triton.language as tl
from torch import Tensor

from onward_protocol.sampling import NOT_FINITE, SAMPLE
from onward_worker.kernels import noise
from onward_worker.kernels.operands import SamplingRows
from onward_worker.kernels.triton.chunks import CHUNK, WARPS, Chunks, load_chunk, load_results
from onward_worker.kernels.triton.compiler import inline, kernel, program

_DIGITS = tl.constexpr(16)
_MAX_ROUNDS = tl.constexpr(8)
_ROUNDS = {torch.bfloat16: 4, torch.float16: 5, torch.float32: _MAX_ROUNDS.value}
"""Enough for the bits of a float32 that this type can set."""

_SAMPLE = tl.constexpr(SAMPLE)
_NOT_FINITE = tl.constexpr(NOT_FINITE)
_MIN_TEMPERATURE = tl.constexpr(noise.MIN_TEMPERATURE)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, noise.MULTIPLIERS)
_TOKEN_STRIDE = tl.constexpr(noise.TOKEN_STRIDE)
_UNIFORM_BITS = tl.constexpr(noise.UNIFORM_BITS)
_UNIFORM_STEP = tl.constexpr(2.0**-noise.UNIFORM_BITS)


def sample(logits: Tensor, rows: SamplingRows) -> Tensor:
    logits, chunks, rounds = logits.contiguous(), Chunks(logits), _ROUNDS[logits.dtype]
    peaks, scores, winners = chunks.results(), chunks.results(), chunks.results(dtype=torch.int32)
    counts, masses = (chunks.results(_MAX_ROUNDS.value * _DIGITS.value) for _ in range(2))
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    options = {**chunks.sizes, "num_warps": WARPS}
    settings = (rows.targets, rows.temperature, rows.top_k, rows.top_p)
    search = (logits, peaks, counts, masses, *settings)

    _find_peaks[chunks.grid](logits, peaks, scores, winners, **options)
    for step in range(2 * rounds):
        _tally[chunks.grid](*search, step, rounds, **options)
    draw = (rows.min_p, rows.seed, rows.row_positions, scores, winners)
    _draw[chunks.grid](*search, *draw, rounds, **options)
    _pick[(len(logits),)](peaks, scores, winners, rows.targets, tokens, **chunks.sizes)
    return tokens


@kernel
def _find_peaks(
    logits: tl.tensor,
    peaks: tl.tensor,
    scores: tl.tensor,
    winners: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Each chunk's greedy winner, and its peak, which is infinite if any logit is not finite."""
    for chunk in range(tl.program_id(1), tl.cdiv(VOCAB, CHUNK), tl.num_programs(1)):
        token, x = load_chunk(logits, chunk, VOCAB)
        x = tl.where((tl.abs(x) < float("inf")) | (token >= VOCAB), x, float("inf"))
        peak, index = tl.max(x, 0, return_indices=True)
        at = program(0) * CHUNKS + chunk
        tl.store(peaks + at, peak)
        tl.store(scores + at, peak)
        tl.store(winners + at, index + chunk * CHUNK)


@kernel
def _tally(
    logits: tl.tensor,
    peaks: tl.tensor,
    counts: tl.tensor,
    masses: tl.tensor,
    targets: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    step: int,
    ROUNDS: tl.constexpr,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """One round: first all those of top-k, which count tokens, then top-p's, which weigh them."""
    row, counting, done = program(0), step < ROUNDS, step % ROUNDS
    temperature = _temperature(targets, temperatures, row)
    top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
    if (temperature == 0) | ~tl.where(counting, (top_k > 0) & (top_k < VOCAB), top_p < 1):
        return
    by_count, by_mass = _cutoffs(counts, masses, top_k, top_p, step, ROUNDS, VOCAB, CHUNKS)
    digit = tl.arange(0, _DIGITS)
    choices = tl.where(counting, by_count, by_mass) + _place(digit, done)
    peak = tl.max(load_results(peaks, float("-inf"), VOCAB, CHUNKS))
    for chunk in range(tl.program_id(1), tl.cdiv(VOCAB, CHUNK), tl.num_programs(1)):
        token, x = load_chunk(logits, chunk, VOCAB)
        key = _key(x)
        amount = tl.where(counting, 1.0, _weigh(x, peak, temperature))
        amount = tl.where((token < VOCAB) & (key >= by_count), amount, 0.0)
        kept = tl.sum(tl.where(key[None, :] >= choices[:, None], amount[None, :], 0.0), 1)
        at = ((row * _MAX_ROUNDS + done) * CHUNKS + chunk) * _DIGITS + digit
        tl.store(counts + at, kept, counting)
        tl.store(masses + at, kept, ~counting)


@kernel
def _draw(
    logits: tl.tensor,
    peaks: tl.tensor,
    counts: tl.tensor,
    masses: tl.tensor,
    targets: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    scores: tl.tensor,
    winners: tl.tensor,
    ROUNDS: tl.constexpr,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Replaces each chunk's greedy winner with the best of its kept tokens under the noise."""
    row = program(0)
    temperature = _temperature(targets, temperatures, row)
    if temperature == 0:
        return
    top_k, top_p, min_p = tl.load(top_ks + row), tl.load(top_ps + row), tl.load(min_ps + row)
    by_count, by_mass = _cutoffs(counts, masses, top_k, top_p, 2 * ROUNDS, ROUNDS, VOCAB, CHUNKS)
    peak = tl.max(load_results(peaks, float("-inf"), VOCAB, CHUNKS))
    seed, position = tl.load(seeds + row), tl.load(positions + row).to(tl.uint32)
    stream = _mix(_mix(_mix(seed.to(tl.uint32)) + (seed >> 32).to(tl.uint32)) + position)
    for chunk in range(tl.program_id(1), tl.cdiv(VOCAB, CHUNK), tl.num_programs(1)):
        token, x = load_chunk(logits, chunk, VOCAB)
        weight = _weigh(x, peak, temperature)
        kept = (token < VOCAB) & (_key(x) >= tl.maximum(by_count, by_mass)) & (weight >= min_p)
        bits = _mix(stream + token.to(tl.uint32) * _TOKEN_STRIDE) >> (32 - _UNIFORM_BITS)
        exponential = -tl.log((bits.to(tl.float32) + 0.5) * _UNIFORM_STEP)
        score, index = tl.max(tl.where(kept, weight / exponential, 0.0), 0, return_indices=True)
        tl.store(scores + row * CHUNKS + chunk, score)
        tl.store(winners + row * CHUNKS + chunk, index + chunk * CHUNK)


@inline
def _temperature(targets: tl.tensor, temperatures: tl.tensor, row: tl.tensor) -> tl.tensor:
    """0 for a row that is not sampled, such as one that waits for its logits processors."""
    return tl.where(tl.load(targets + row) == _SAMPLE, tl.load(temperatures + row), 0.0)


@kernel
def _pick(
    peaks: tl.tensor,
    scores: tl.tensor,
    winners: tl.tensor,
    targets: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row = program(0)
    finite = tl.max(load_results(peaks, float("-inf"), VOCAB, CHUNKS)) < float("inf")
    best = tl.argmax(load_results(scores, float("-inf"), VOCAB, CHUNKS), 0)
    target = tl.load(targets + row)
    token = tl.where(target == _SAMPLE, tl.load(winners + row * CHUNKS + best), target)
    tl.store(tokens + row, tl.where(finite, token, _NOT_FINITE))


@inline
def _cutoffs(
    counts: tl.tensor,
    masses: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    steps: tl.tensor,
    ROUNDS: tl.constexpr,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Both cutoffs' keys, as far as this many steps have fixed them. An unused filter's is 0."""
    counted = tl.where((top_k > 0) & (top_k < VOCAB), tl.minimum(steps, ROUNDS), 0)
    count = _totals(counts, counted, VOCAB, CHUNKS)
    mass = _totals(masses, tl.where(top_p < 1, steps - ROUNDS, 0), VOCAB, CHUNKS)
    # The first round's first choice keeps everything, so the largest tally is the whole mass.
    return _highest(count, top_k.to(tl.float32)), _highest(mass, top_p * tl.max(tl.max(mass, 1)))


@inline
def _totals(
    tallies: tl.tensor, rounds: tl.tensor, VOCAB: tl.constexpr, CHUNKS: tl.constexpr
) -> tl.tensor:
    """[round, digit]: tallies over the whole row, with zeros for the rounds still to come."""
    done, chunk = tl.arange(0, _MAX_ROUNDS)[:, None, None], tl.arange(0, CHUNKS)[None, :, None]
    digit = tl.arange(0, _DIGITS)[None, None, :]
    at = ((program(0) * _MAX_ROUNDS + done) * CHUNKS + chunk) * _DIGITS + digit
    return tl.sum(tl.load(tallies + at, (done < rounds) & (chunk * CHUNK < VOCAB), other=0.0), 1)


@inline
def _highest(totals: tl.tensor, needed: tl.tensor) -> tl.tensor:
    """The key made of each round's highest digit that keeps enough."""
    enough = (totals >= needed) & (totals > 0)
    digits = tl.max(tl.where(enough, tl.arange(0, _DIGITS)[None, :], 0), 1)
    return tl.sum(_place(digits, tl.arange(0, _MAX_ROUNDS)))


@inline
def _place(digit: tl.tensor, done: tl.tensor) -> tl.tensor:
    return digit.to(tl.uint32) << (28 - 4 * done).to(tl.uint32)


@inline
def _key(x: tl.tensor) -> tl.tensor:
    """Sign and magnitude become an offset from the middle, where both zeros meet."""
    magnitude = tl.abs(x).to(tl.uint32, bitcast=True)
    return tl.where(x < 0, 0x80000000 - magnitude, 0x80000000 + magnitude)


@inline
def _weigh(x: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp((x - peak) / tl.maximum(temperature, _MIN_TEMPERATURE))


@inline
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 15)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 15)
