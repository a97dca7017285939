"""Sampling noise: a hash of seed, position and token, so no draw depends on its batch.

The token with the largest probability divided by its exponential noise is a fair draw.
"""

import torch
from torch import Tensor

MIN_TEMPERATURE = 1e-30
"""Dividing by less could overflow; the draw is greedy long before."""
MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
"""From Christopher Wellons's hash prospector, in the public domain."""
TOKEN_STRIDE = 0x1E3779B9
UNIFORM_BITS = 23

_WORD = 0xFFFFFFFF


def exponential(seed: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    key = _mix(_mix(_mix(seed) + (seed >> 32)) + positions)
    bits = _mix(key[:, None] + torch.arange(vocab_size, device=seed.device) * TOKEN_STRIDE)
    return -torch.log(((bits >> (32 - UNIFORM_BITS)).float() + 0.5) / 2**UNIFORM_BITS)


def _mix(bits: Tensor) -> Tensor:
    bits = bits & _WORD
    bits = (bits ^ (bits >> 16)) * MULTIPLIERS[0] & _WORD
    bits = (bits ^ (bits >> 15)) * MULTIPLIERS[1] & _WORD
    return bits ^ (bits >> 15)
