"""Integers of a few bits, packed into bytes or words from the lowest bit up."""

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK = 1 << 17
"""Elements whose temporaries stay in the cache."""


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row, as new uint8. A field may straddle two words."""
    packed = words.contiguous().view(torch.uint8)
    if bits == 4:
        pairs = packed.to(torch.int16)
        for chunk in torch.split(pairs.view(-1), _CHUNK):
            chunk.bitwise_or_(chunk << 4).bitwise_and_(0x0F0F)
        fields = pairs.view(torch.uint8)
    else:
        fields = packed.clone() if bits == 8 else _unpack_by_eights(packed, bits)
    return fields[..., :count].contiguous()


def centre(fields: Tensor, bits: int) -> Tensor:
    """Less their midpoint, as int8, in place."""
    return fields.sub_(1 << bits - 1).view(torch.int8)


def _unpack_by_eights(packed: Tensor, bits: int) -> Tensor:
    """Every `bits` bytes hold eight fields."""
    runs = torch.unflatten(functional.pad(packed, (0, -packed.shape[-1] % bits)), -1, (-1, bits))
    fields = runs.new_empty(*runs.shape[:-1], 8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        torch.bitwise_right_shift(runs[..., byte], shift, out=fields[..., index])
        if shift + bits > 8:
            fields[..., index] |= runs[..., byte + 1] << 8 - shift
    return fields.bitwise_and_((1 << bits) - 1).flatten(-2)
