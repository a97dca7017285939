"""Evens out the channels of attention heads, which share one scale in an integer KV cache.

A query's channel may be divided by whatever its key's is multiplied by, and so may the output's for
a value's. The factors are powers of two, which change no bit of a float.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from onward_worker.kernels.operands import ScaledWeight
from onward_worker.kernels.ops import HeadNorms
from onward_worker.layers.dense import Linear
from onward_worker.weights.params import MatrixParam, WeightRegistry

_WIDEST_EXPONENT = 24


class HeadFactors(NamedTuple):
    qkv: Tensor
    """For a token's queries, keys and values, end to end."""
    output: Tensor
    """For what attention makes of them."""


def head_factors(query: Tensor, key: Tensor, value: Tensor, rotated: int = 0) -> HeadFactors:
    """From the usual size of each channel, as [heads, head_dim], before RoPE on `rotated`."""
    keys, values = _key_factors(query, key, rotated), _powers_of_two(-_log(value))
    queries, output = (1 / f.repeat_interleave(len(query) // len(key), 0) for f in (keys, values))
    return HeadFactors(torch.cat([queries, keys, values]).flatten(), output.flatten())


def balance_heads(
    weights: WeightRegistry, q: Linear, kv: Linear, out: Linear, head_dim: int, rotated: int | None
) -> None:
    """Takes effect once the layers are loaded. `q` and `kv` may be one.

    `rotated` is None if queries and keys must stay as they are.
    """
    if weights.dtype != torch.float32:
        inputs = list(dict.fromkeys([q.weight, kv.weight]))
        weights.then(lambda: _balance(inputs, out.weight, head_dim, rotated))


def _balance(
    inputs: list[MatrixParam], out: MatrixParam, head_dim: int, rotated: int | None
) -> None:
    """The factors do not depend on the weights' bits, so a self-draft can share the KV cache."""
    if not isinstance(last := out.value, ScaledWeight):
        return
    weights = [param.value for param in inputs if isinstance(param.value, ScaledWeight)]
    heads = last.inputs // head_dim
    sizes = torch.cat([weight.output_sizes() for weight in weights]).view(-1, head_dim)
    query, (key, _) = sizes[:heads], sizes[heads:].chunk(2)
    # A value matters as much as the columns that read it.
    value = 1 / last.input_scales.view(len(key), -1, head_dim).amax(1)
    if rotated is None:
        query, key = torch.ones_like(query), torch.ones_like(key)
    factors = head_factors(query, key, value, rotated or 0)
    parts = factors.qkv.split_with_sizes([weight.outputs for weight in weights])
    for param, weight, part in zip(inputs, weights, parts, strict=True):
        param.value = weight.scale_outputs(part)
    out.value = replace(last, input_scales=last.input_scales * factors.output)


def balance_norms(norms: HeadNorms, rotated: int) -> HeadNorms:
    [factors] = _key_factors(norms.query[None].abs(), norms.key[None].abs(), rotated)
    return HeadNorms(norms.query / factors, norms.key * factors, norms.eps)


def _key_factors(query: Tensor, key: Tensor, rotated: int) -> Tensor:
    sizes = torch.stack([query.view(len(key), -1, key.shape[1]).amax(1), key])
    if rotated:  # RoPE mixes each channel of one half with its like in the other.
        sizes[..., :rotated] = torch.maximum(*sizes[..., :rotated].chunk(2, -1)).repeat(1, 1, 2)
    return _powers_of_two((_log(sizes[0]) - _log(sizes[1])) / 2)


def _log(sizes: Tensor) -> Tensor:
    return sizes.float().log2().clamp(-126, 126)


def _powers_of_two(exponents: Tensor) -> Tensor:
    """A head's middle channel stays as it is."""
    exponents = exponents - exponents.quantile(0.5, 1, keepdim=True)
    return exponents.round().clamp(-_WIDEST_EXPONENT, _WIDEST_EXPONENT).exp2()
