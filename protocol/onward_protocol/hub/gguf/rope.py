"""A GGUF file's `rope_parameters`, which it spreads over keys and tensors."""

import math
from collections.abc import Mapping
from typing import Any

from gguf import GGMLQuantizationType

from onward_protocol.hub.gguf.header import GgufTensor
from onward_protocol.hub.gguf.metadata import GgufMetadata

_Rope = dict[str, Any]

_YARN_FIELDS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
}


def read_rope(
    own: GgufMetadata, tensors: Mapping[str, GgufTensor], head_dim: int, context: int
) -> _Rope:
    rotated = own.get("rope.dimension_count", head_dim)
    kind = own.get("rope.scaling.type", "linear")
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear", 0.0)) or 1.0
    original = own.get("rope.scaling.original_context_length", context)
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise own.unsupported("rope.scaling.type", "onward knows linear, yarn and longrope")

    def factors(name: str) -> list[float]:
        tensor = tensors.get(f"{name}.weight")
        if not tensor or (tensor.type, tensor.shape) != (GGMLQuantizationType.F32, (rotated // 2,)):
            raise own.fault(f"{name}.weight must hold {rotated // 2} numbers of type F32")
        return list(tensor.read_rows(0, 1)[0].view("<f4").tolist())

    scalings: dict[str, _Rope] = {}
    if kind == "linear" and factor != 1:
        scalings[kind] = {"factor": factor}
    if kind == "yarn":
        scalings[kind] = {"original_max_position_embeddings": original, **_yarn(own, factor)}
    if "rope_freqs.weight" in tensors:
        scalings["per_frequency"] = {"factors": factors("rope_freqs")}
    if kind == "longrope" or "rope_factors_long.weight" in tensors:
        scalings["longrope"] = {
            "original_max_position_embeddings": original,
            "attention_factor": own.get("rope.scaling.attn_factor", 1.0),
            "short_factor": factors("rope_factors_short"),
            "long_factor": factors("rope_factors_long"),
        }
    if len(scalings) > 1:
        raise own.fault(f"it scales RoPE twice: {' and '.join(scalings)}")
    kind = next(iter(scalings), "default")
    return {
        "rope_type": kind,
        "rope_theta": own.get("rope.freq_base", 1e4),
        "partial_rotary_factor": rotated / head_dim,
        **scalings.get(kind, {}),
    }


def _yarn(own: GgufMetadata, factor: float) -> _Rope:
    yarn: _Rope = {"factor": factor, "truncate": own.get("rope.scaling.yarn_truncate", True)}
    if (damping := own.get("rope.scaling.yarn_log_multiplier", 0.0)) > 0:  # mscale_all_dim
        growth = 0.1 * math.log(max(factor, 1))
        yarn["attention_factor"] = (1 + growth) / (1 + damping * growth)
    given = {field: own.get(f"rope.scaling.{key}", 0.0) for key, field in _YARN_FIELDS.items()}
    return yarn | {field: value for field, value in given.items() if value}
