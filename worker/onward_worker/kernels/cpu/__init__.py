"""The tuned CPU kernels. Each row's result is the same whatever shares its batch."""

from onward_worker.kernels.cpu.attend import attention, shared_attention
from onward_worker.kernels.cpu.beams import beam_attention
from onward_worker.kernels.cpu.cache import allocate_cache, copy_blocks, rotate_and_cache
from onward_worker.kernels.cpu.embedding import embed
from onward_worker.kernels.cpu.experts import combine_experts, expert_linear, replace_expert
from onward_worker.kernels.cpu.norms import add_layer_norm, add_rms_norm
from onward_worker.kernels.cpu.products import linear
from onward_worker.kernels.cpu.recurrent import delta_rule, sigmoid_gate
from onward_worker.kernels.cpu.routing import choose_copies, route, sort_routes
from onward_worker.kernels.cpu.rows import (
    gather_angles,
    place_rows,
    rebuild_padding,
    remove_padding,
    store_tokens,
)
from onward_worker.kernels.cpu.sampling import logprobs, mask_logits, sample
from onward_worker.kernels.cpu.weights import pack_weight

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "allocate_cache",
    "attention",
    "beam_attention",
    "choose_copies",
    "combine_experts",
    "copy_blocks",
    "delta_rule",
    "embed",
    "expert_linear",
    "gather_angles",
    "linear",
    "logprobs",
    "mask_logits",
    "pack_weight",
    "place_rows",
    "rebuild_padding",
    "remove_padding",
    "replace_expert",
    "rotate_and_cache",
    "route",
    "sample",
    "shared_attention",
    "sigmoid_gate",
    "sort_routes",
    "store_tokens",
]
