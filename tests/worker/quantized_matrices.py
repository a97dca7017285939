"""Random `QuantizedMatrix`es, in the formats that checkpoints have."""

import torch

from onward_worker.kernels.quantized import E2M1_LEVELS, GroupValues, QuantizedMatrix

ROW = 1 << 30
"""As a group's size: the whole row."""
FORMATS = {
    "Q4_0": {"bits": 4, "group": 32},
    "Q8_0": {"bits": 8, "group": 32},
    "Q4_K": {"bits": 4, "group": 32, "dtype": torch.int8, "block": 256, "offsets": torch.int8},
    "Q6_K": {"bits": 6, "group": 16, "dtype": torch.int8, "block": 256},
    "NVFP4": {"bits": 4, "group": 16, "levels": E2M1_LEVELS, "block": ROW},
    "act-order": {"bits": 3, "group": 128, "offsets": torch.float32, "ordered": True},
    "W8A8": {"bits": 8, "group": ROW, "dtype": torch.bfloat16},
}


def random_matrix(name, *shape):
    return _random_matrix(shape, **FORMATS[name])


def _random_matrix(
    shape, bits, group, dtype=torch.float16, block=None, offsets=None, levels=None, ordered=False
):
    *rows, columns = shape

    def values(size, dtype, scale=1.0):
        numbers = torch.randn(*rows, -(-columns // size))
        numbers = (numbers * 20).clamp(-127, 127) if dtype == torch.int8 else numbers * scale
        return GroupValues(numbers.to(dtype), min(size, columns))

    signed = not (offsets or levels)
    codes = (torch.randint(2**bits, shape) - signed * 2 ** (bits - 1)).to(torch.int8)
    return QuantizedMatrix(
        codes,
        bits,
        values(group, dtype, 2.0**-bits),
        offsets and values(group, offsets),
        signed,
        levels,
        block and values(block, torch.float32, 0.01),
        block and offsets and values(block, torch.float32, 0.01),
        torch.rand(*rows[:-1], columns).argsort().int() if ordered else None,
    )
