"""The GPU kernels. Matmuls of floats are left to torch, and no step reads from the device."""

from onward_worker.kernels.ops import register
from onward_worker.kernels.triton.attend import attention
from onward_worker.kernels.triton.beams import beam_attention, shared_attention
from onward_worker.kernels.triton.cache import copy_blocks, rotate_and_cache
from onward_worker.kernels.triton.experts import combine_experts, expert_linear, route, sort_routes
from onward_worker.kernels.triton.matmul import linear
from onward_worker.kernels.triton.recurrent import delta_rule, sigmoid_gate
from onward_worker.kernels.triton.rows import (
    add_layer_norm,
    add_rms_norm,
    embed,
    gather_angles,
    rebuild_padding,
    remove_padding,
    store_tokens,
    swiglu,
)
from onward_worker.kernels.triton.sampling import sample
from onward_worker.kernels.triton.scoring import logprobs
from onward_worker.kernels.triton.weights import (
    pack_fp8,
    pack_quantized,
    pack_weight,
    replace_expert,
)

register(
    __name__,
    attention,
    shared_attention,
    beam_attention,
    copy_blocks,
    rotate_and_cache,
    route,
    sort_routes,
    expert_linear,
    combine_experts,
    replace_expert,
    sigmoid_gate,
    delta_rule,
    store_tokens,
    remove_padding,
    rebuild_padding,
    embed,
    gather_angles,
    add_rms_norm,
    add_layer_norm,
    pack_weight,
    pack_fp8,
    pack_quantized,
    linear,
    swiglu,
    sample,
    logprobs,
)
