"""The GPU kernels. Products are left to torch, and none of these reads from the device."""

from onward_worker.kernels.triton.attend import attention
from onward_worker.kernels.triton.beams import beam_attention, shared_attention
from onward_worker.kernels.triton.cache import copy_blocks, rotate_and_cache
from onward_worker.kernels.triton.experts import combine_experts, expert_linear
from onward_worker.kernels.triton.padding import rebuild_padding, remove_padding, store_tokens
from onward_worker.kernels.triton.recurrent import delta_rule, sigmoid_gate
from onward_worker.kernels.triton.routing import route, sort_routes
from onward_worker.kernels.triton.rows import (
    add_layer_norm,
    add_rms_norm,
    embed,
    gather_angles,
    linear,
    swiglu,
)
from onward_worker.kernels.triton.sampling import sample
from onward_worker.kernels.triton.scoring import logprobs

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "beam_attention",
    "combine_experts",
    "copy_blocks",
    "delta_rule",
    "embed",
    "expert_linear",
    "gather_angles",
    "linear",
    "logprobs",
    "rebuild_padding",
    "remove_padding",
    "rotate_and_cache",
    "route",
    "sample",
    "shared_attention",
    "sigmoid_gate",
    "sort_routes",
    "store_tokens",
    "swiglu",
]
