"""The dispatched operations, each with its portable torch version, and their own operands.

`dtype` is the least precision that a result must have: a platform's kernels may keep more.
The residual stream is float32 everywhere. Plug-ins match parameters and fields by name.
"""

from onward_worker.kernels.dispatch import register
from onward_worker.kernels.operands import Attended, HeadNorms, KVCacheGroupSpec, KVCacheSpec
from onward_worker.kernels.ops.beams import NO_SLOT, beam_attention, shared_attention
from onward_worker.kernels.ops.dense import (
    activate,
    add_layer_norm,
    add_rms_norm,
    embed,
    linear,
    pack_fp8,
    pack_quantized,
    pack_weight,
    sigmoid_gate,
    swiglu,
)
from onward_worker.kernels.ops.experts import (
    ELSEWHERE,
    Routes,
    Routing,
    SortedRoutes,
    choose_copies,
    combine_experts,
    expert_linear,
    most_tiles,
    replace_expert,
    route,
    sort_routes,
)
from onward_worker.kernels.ops.kv_cache import (
    allocate_cache,
    copy_blocks,
    gather_angles,
    rotate_and_cache,
)
from onward_worker.kernels.ops.padding import (
    place_rows,
    rebuild_padding,
    remove_padding,
    store_tokens,
)
from onward_worker.kernels.ops.paged_attention import AttentionSpec, append_mask, attention
from onward_worker.kernels.ops.recurrent import (
    MAX_TAPS,
    STRIP,
    UNIT_EPS,
    DeltaRule,
    DeltaShape,
    delta_rule,
)
from onward_worker.kernels.ops.sampling import logprobs, mask_logits, sample

__all__ = [
    "ELSEWHERE",
    "MAX_TAPS",
    "NO_SLOT",
    "STRIP",
    "UNIT_EPS",
    "Attended",
    "AttentionSpec",
    "DeltaRule",
    "DeltaShape",
    "HeadNorms",
    "KVCacheGroupSpec",
    "KVCacheSpec",
    "Routes",
    "Routing",
    "SortedRoutes",
    "activate",
    "add_layer_norm",
    "add_rms_norm",
    "allocate_cache",
    "append_mask",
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
    "most_tiles",
    "pack_fp8",
    "pack_quantized",
    "pack_weight",
    "place_rows",
    "rebuild_padding",
    "register",
    "remove_padding",
    "replace_expert",
    "rotate_and_cache",
    "route",
    "sample",
    "shared_attention",
    "sigmoid_gate",
    "sort_routes",
    "store_tokens",
    "swiglu",
]
