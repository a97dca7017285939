"""Compiles the kernels for a GPU that need not be present, and prints what it found as JSON.

The operations are called as a model calls them. Only the driver is replaced, and the launch left
out, so Triton itself derives each variant. It runs as a program, away from the interpreter.
"""

import importlib
import json
import pkgutil
import re
import sys
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from onward_worker.kernels import triton as kernels
from onward_worker.kernels.operands import BLOCK_SIZE, Activation, StateRows, Weight
from onward_worker.kernels.ops import AttentionSpec, DeltaRule, DeltaShape, HeadNorms
from onward_worker.kernels.triton import deterministic
from tests.worker.batches import block_tables, metadata_of, packing_of, sampling_rows
from tests.worker.triton.compile_experts import run_experts
from tests.worker.triton.compile_quantized import check_quantized

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Model(NamedTuple):
    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    bias: bool = False


LLAMA_8B = Model(torch.bfloat16, 32, 8, 128)
OTHERS = [Model(torch.float32, 6, 2, 80, bias=True), Model(torch.float16, 8, 1, 256, bias=True)]
WARM_UP = [([2], [0]), ([1], [1])]
LATER = [([], []), ([1], [0]), ([16, 1], [0, 9000]), ([1] * 16, [15] * 16), ([300, 0], [7, 0])]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_tiled(model, query_lens, cached, window=None):
    """The operations whose tiles, and so whose shared memory, depend on the model."""
    dtype, heads, kv_heads, head_dim, bias = model
    tables = block_tables([new + old for new, old in zip(query_lens, cached, strict=True)])
    metadata, width = metadata_of(query_lens, cached, tables), heads * head_dim
    cache = empty(3, 32, 2, BLOCK_SIZE, kv_heads, head_dim, dtype=dtype)[:, 1]
    qkv = empty(sum(query_lens), width + 2 * kv_heads * head_dim, dtype=dtype)
    query = kernels.rotate_and_cache(qkv, empty(9, head_dim), cache, metadata)
    kernels.attention(query, cache, metadata, AttentionSpec(window))
    attended = deterministic.attention(query, cache, metadata, AttentionSpec(window))
    biases = empty(width, dtype=dtype) if bias else None
    return deterministic.linear(attended, Weight(empty(width, width, dtype=dtype), biases, False))


def run_step(model, query_lens, cached, window=None):
    update, dtype, vocab = run_tiled(model, query_lens, cached, window), model.dtype, 128256
    packing = packing_of(query_lens, [1] * len(query_lens))
    input_ids, slots = empty(4, 8192, dtype=torch.int32), packing.slots
    kernels.copy_blocks(empty(3, 2**21, dtype=dtype), slots, slots)
    kernels.store_tokens(input_ids, slots, slots)
    token_ids = kernels.remove_padding(input_ids, packing)
    residual = kernels.embed(
        Weight(empty(vocab, update.shape[1], dtype=dtype), None, False), token_ids
    )
    for addend in (None, update):
        kernels.add_rms_norm(addend, residual, empty(update.shape[1]), 1e-5, dtype)
    for hidden in (update, residual):
        kernels.rebuild_padding(hidden, packing)
    kernels.swiglu(empty(len(update), 2 * 14336, dtype=dtype))
    run_experts(update)
    logits, rows = empty(len(query_lens), vocab, dtype=dtype), sampling_rows(len(query_lens))
    kernels.logprobs(logits, kernels.sample(logits, rows), rows.num_logprobs)


def run_options():
    """What only some families ask for, with the widest heads."""
    dtype, head_dim, metadata = torch.bfloat16, 256, metadata_of([2], [0], [[1]])
    cache, qkv = empty(3, 2, BLOCK_SIZE, 1, head_dim, dtype=dtype), empty(2, 1536, dtype=dtype)
    gain, positions = empty(1536), metadata.positions
    angles = kernels.gather_angles(empty(9, 64), positions, positions, positions)
    kernels.rotate_and_cache(qkv, angles, cache, metadata, head_dim, HeadNorms(gain, gain, 1e-6))
    query = kernels.rotate_and_cache(qkv, None, cache, metadata, head_dim)
    kernels.attention(query, cache, metadata, AttentionSpec(scale=0.1, causal=False))
    kernels.add_layer_norm(qkv, empty(2, 1536), gain, gain, 1e-5, dtype, replaces=True)
    for gated, activation in enumerate((Activation.GELU, Activation.GELU_TANH)):
        kernels.linear(qkv, Weight(qkv.new_empty(4096, 1536), None, gated, activation=activation))


def run_beams():
    """As a decoder calls them, and as T5 does."""
    dtype, metadata, bias = torch.bfloat16, metadata_of([2], [0], [[1]]), empty(8, 9)
    cache, query = empty(3, 2, BLOCK_SIZE, 2, 128, dtype=dtype), empty(2, 8, 128, dtype=dtype)
    lineage = empty(2, 3, dtype=torch.int32)
    plain, biased = AttentionSpec(), AttentionSpec(scale=1.0, bias=bias)
    shared = kernels.shared_attention(query, cache, metadata, plain)
    kernels.beam_attention(query, cache, lineage, shared, plain)
    kernels.rotate_and_cache(empty(2, 512, dtype=dtype), None, cache, metadata, 128)
    kernels.shared_attention(query, cache, metadata, biased)
    kernels.beam_attention(query, cache, lineage, None, biased)
    relu = Weight(empty(64, 1024, dtype=dtype), None, False, activation=Activation.RELU)
    kernels.linear(query.flatten(1), relu)


def run_hybrid():
    shape, metadata = DeltaShape(16, 32, 128, 128, 4), metadata_of([2], [0], [[1]])
    rule = DeltaRule(shape, empty(4, shape.convolved), empty(32), empty(32), empty(128), 1e-6)
    x, states = empty(2, 12352, dtype=torch.bfloat16), empty(3, shape.state_floats)
    out = kernels.delta_rule(x, states, rule, StateRows(*[metadata.last_page_len] * 3), metadata)
    kernels.sigmoid_gate(out, out)


def declared():
    """Kernels return nothing, unlike the functions that they inline."""
    names = (f"{kernels.__name__}.{found.name}" for found in pkgutil.iter_modules(kernels.__path__))
    return [
        value.fn.__name__
        for name in names
        for value in vars(importlib.import_module(name)).values()
        if isinstance(value, triton.JITFunction) and value.fn.__annotations__["return"] is None
    ]


def compile_only(target):
    """Makes launches compile for the target instead, into the dictionary that it returns."""
    variants = {}

    def launcher(function, grid):
        def launch(*args, **kwargs):
            variant = function.warmup(*args, grid=grid, **kwargs)
            variants[variant.hash] = variant

        return launch

    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = launcher
    torch.version.hip = "7" if target.backend == "hip" else None
    return variants


def has_narrow_loads(variant):
    """Whether it reads more than a stray value two bytes at a time."""
    assembly = variant.asm.get("ptx") or variant.asm["amdgcn"]
    return len(re.findall(r"ld\.global\.b16|_load_ushort", assembly)) > 1


def main(target):
    variants = compile_only(TARGETS[target])
    for batch in WARM_UP:
        run_step(LLAMA_8B, *batch)
    warm = len(variants)
    for window, batch in enumerate(LATER):
        run_step(LLAMA_8B, *batch, window or None)
    narrow = [variant.name for variant in variants.values() if has_narrow_loads(variant)]
    late = [variant.name for variant in list(variants.values())[warm:]]
    run_options()
    run_hybrid()
    run_beams()
    for model in OTHERS:
        for batch in WARM_UP:
            run_tiled(model, *batch)
    late_codes, wasteful = check_quantized(variants, every_format=target == "sm_90")
    late += late_codes
    shared = [(variant.name, variant.metadata.shared) for variant in variants.values()]
    found = {"shared_memory": shared, "after_warm_up": late, "narrow_loads": narrow}
    print(json.dumps({"declared": declared(), **found, "wasteful": wasteful}))


if __name__ == "__main__":
    main(sys.argv[1])
