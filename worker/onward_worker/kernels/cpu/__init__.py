"""The tuned CPU kernels. Each row's result is the same whatever shares its batch."""

from onward_worker.kernels.cpu.attend import attention, shared_attention
from onward_worker.kernels.cpu.beams import beam_attention
from onward_worker.kernels.cpu.cache import allocate_cache, copy_blocks, rotate_and_cache
from onward_worker.kernels.cpu.coded_weights import pack_quantized
from onward_worker.kernels.cpu.experts import (
    choose_copies,
    combine_experts,
    expert_linear,
    replace_expert,
    route,
    sort_routes,
)
from onward_worker.kernels.cpu.matmul import linear
from onward_worker.kernels.cpu.norms import add_layer_norm, add_rms_norm
from onward_worker.kernels.cpu.recurrent import delta_rule, sigmoid_gate
from onward_worker.kernels.cpu.rows import (
    embed,
    gather_angles,
    place_rows,
    rebuild_padding,
    remove_padding,
    store_tokens,
)
from onward_worker.kernels.cpu.sampling import logprobs, mask_logits, sample
from onward_worker.kernels.cpu.weights import pack_weight
from onward_worker.kernels.ops import register

register(
    __name__,
    attention,
    shared_attention,
    beam_attention,
    allocate_cache,
    copy_blocks,
    rotate_and_cache,
    route,
    choose_copies,
    sort_routes,
    expert_linear,
    combine_experts,
    replace_expert,
    linear,
    add_rms_norm,
    add_layer_norm,
    sigmoid_gate,
    delta_rule,
    store_tokens,
    remove_padding,
    rebuild_padding,
    place_rows,
    gather_angles,
    embed,
    mask_logits,
    sample,
    logprobs,
    pack_weight,
    pack_quantized,
)
