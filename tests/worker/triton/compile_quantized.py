"""The quantized kernels' part of compile_kernels.py, at the width of Llama 8B."""

import re
import subprocess
import tempfile

import torch
import triton

from onward_worker.doctor.quantized_checks import FORMATS
from onward_worker.kernels import triton as kernels
from onward_worker.kernels.operands import Activation, Shard
from onward_worker.kernels.triton import deterministic, fp8, weights
from onward_worker.kernels.triton.experts import multiply_experts

WIDTH = 4096
LOOKED_UP = FORMATS["MXFP4"]._replace(levels=tuple(range(-120, 120, 15)))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def packed(form, *stack, dtype=torch.bfloat16):
    """`pack_quantized` would read the FP8 codes."""
    matrix = form.draw(torch.device("meta"), *stack, WIDTH, WIDTH)
    return weights._pack(weights.QuantizedWeight, matrix, None, not stack, dtype, Activation.NONE)


def is_wasteful(variant):
    """Whether it loads its 32-bit words of codes one by one, or spills registers."""
    if assembly := variant.asm.get("amdgcn"):
        return "_load_dwordx4" not in assembly or not re.search(r"vgpr_spill_count: +0", assembly)
    with tempfile.NamedTemporaryFile() as file:
        file.write(variant.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    narrow = re.findall(r"ld\.global\.b32|cp\.async.*, 0x4,", variant.asm["ptx"])
    return len(narrow) > 16 or "STACK:0" not in usage


def check_quantized(variants, every_format):
    """The kernels that a layer's first call left uncompiled, and the wasteful matmuls."""
    start, ids = len(variants), empty(3, 8, dtype=torch.int32)
    layer = packed(FORMATS["Q6_K"])
    kernels.linear(empty(1, WIDTH), layer)
    warm = len(variants)
    for rows in (0, 16, 17, 300, 8192):
        kernels.linear(empty(rows, WIDTH), layer)
    late = [variant.name for variant in list(variants.values())[warm:]]

    kernels.embed(layer, ids[0])
    fp8.round_rows(empty(1, WIDTH))
    routes = kernels.sort_routes(ids, ids.new_empty(160), Shard.of(160))
    multiply_experts(empty(3, WIDTH), packed(FORMATS["GPTQ"], 160), routes)
    others = [FORMATS["Q5_K"], FORMATS["MXFP4"], LOOKED_UP] if every_format else []
    for form in [FORMATS["FP8 blocks"], *others]:
        deterministic.linear(empty(1, WIDTH), packed(form))
    matmuls = [own for own in list(variants.values())[start:] if own.name.startswith("_multiply")]
    wasteful = [variant.name for variant in matmuls if is_wasteful(variant)]
    deterministic.linear(empty(1, WIDTH), packed(FORMATS["Q8_0"], dtype=torch.float32))
    return late, wasteful
