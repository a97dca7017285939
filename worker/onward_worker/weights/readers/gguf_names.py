"""What transformers calls each tensor of a GGUF file, by architecture."""

from typing import NamedTuple


class TensorNames(NamedTuple):
    layers: str
    """What comes before a layer's number."""
    outer: dict[str, str]
    inner: dict[str, str]
    """Within a layer. A stack of experts has `{}` for each one's number."""

    def plus(self, *inner: dict[str, str]) -> "TensorNames":
        added = {key: name for own in inner for key, name in own.items()}
        return self._replace(inner=self.inner | added)


def _weights(**names: str) -> dict[str, str]:
    return {f"{key}.weight": f"{name}.weight" for key, name in names.items()}


def _biased(**names: str) -> dict[str, str]:
    return _weights(**names) | {f"{key}.bias": f"{name}.bias" for key, name in names.items()}


def _experts(name: str) -> dict[str, str]:
    return _weights(**{f"ffn_{kind}_exps": f"{name}.{{}}.{kind}_proj" for kind in _MLP_KINDS})


def _shared_expert(name: str) -> dict[str, str]:
    return _weights(**{f"ffn_{kind}_shexp": f"{name}.{kind}_proj" for kind in _MLP_KINDS})


_MLP_KINDS = ("gate", "up", "down")
_QKV = {f"attn_{kind}": f"self_attn.{kind}_proj" for kind in "qkv"}
_OUT = {"attn_output": "self_attn.o_proj"}
_MLP = {f"ffn_{kind}": f"mlp.{kind}_proj" for kind in _MLP_KINDS}
_FUSED_MLP = _weights(ffn_up="mlp.gate_up_proj", ffn_down="mlp.down_proj")
_NORMS = _weights(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm")
_LATE_NORMS = _weights(attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm")
_POST_NORMS = _weights(
    post_attention_norm="post_attention_layernorm", post_ffw_norm="post_feedforward_layernorm"
)
_HEAD_NORMS = _weights(attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")
_EXPERTS = _weights(ffn_gate_inp="mlp.gate") | _experts("mlp.experts")

_DECODER = TensorNames(
    "model.layers",
    _weights(token_embd="model.embed_tokens", output_norm="model.norm", output="lm_head"),
    _weights(**_OUT),
)
_ATTENTION = _biased(**_QKV, **_OUT)
_LLAMA = _DECODER.plus(_NORMS, _ATTENTION, _biased(**_MLP))

_MIXTRAL = _DECODER.plus(
    _NORMS,
    _weights(
        **_QKV,
        ffn_gate_inp="block_sparse_moe.gate",
        ffn_gate_exps="block_sparse_moe.experts.{}.w1",
        ffn_down_exps="block_sparse_moe.experts.{}.w2",
        ffn_up_exps="block_sparse_moe.experts.{}.w3",
    ),
)
_OLMO2 = _DECODER.plus(_ATTENTION, _weights(**_MLP), _HEAD_NORMS, _POST_NORMS)
_QWEN3_MOE = _DECODER.plus(_NORMS, _ATTENTION, _HEAD_NORMS, _EXPERTS)
_WITH_LAYER_NORMS = TensorNames(
    _DECODER.layers,
    _DECODER.outer | _biased(output_norm="model.norm"),
    _ATTENTION | _biased(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm"),
)
BY_MODEL_TYPE = {
    "llama": _LLAMA,
    "arcee": _LLAMA,
    "ernie4_5": _LLAMA,
    "gemma": _LLAMA,
    "ministral3": _LLAMA,
    "olmo": _LLAMA,
    "cohere": _LLAMA.plus(_HEAD_NORMS),
    "hunyuan_v1_dense": _LLAMA.plus(
        _weights(attn_q_norm="self_attn.query_layernorm", attn_k_norm="self_attn.key_layernorm")
    ),
    "seed_oss": _DECODER.plus(_LATE_NORMS, _biased(**_QKV, **_MLP)),
    "stablelm": _WITH_LAYER_NORMS.plus(_weights(**_MLP)),
    "starcoder2": _WITH_LAYER_NORMS.plus(_biased(ffn_up="mlp.c_fc", ffn_down="mlp.c_proj")),
    "mixtral": _MIXTRAL,
    "granite": _LLAMA,
    "smollm3": _LLAMA,
    "qwen2": _DECODER.plus(_NORMS, _biased(**_QKV, **_MLP)),
    "qwen3": _LLAMA.plus(_HEAD_NORMS),
    "qwen2_moe": _DECODER.plus(
        _NORMS | _biased(**_QKV) | _EXPERTS | _shared_expert("mlp.shared_expert"),
        _weights(ffn_gate_inp_shexp="mlp.shared_expert_gate"),
    ),
    "qwen3_moe": _QWEN3_MOE,
    "olmoe": _QWEN3_MOE,
    "gemma3_text": _LLAMA.plus(
        _HEAD_NORMS, _POST_NORMS, _weights(ffn_norm="pre_feedforward_layernorm")
    ),
    "olmo2": _OLMO2,
    "olmo3": _OLMO2,
    "exaone4": _OLMO2,
    "glm4": _DECODER.plus(
        _NORMS | _biased(**_QKV) | _FUSED_MLP,
        _weights(
            post_attention_norm="post_self_attn_layernorm", post_ffw_norm="post_mlp_layernorm"
        ),
    ),
    "phi": TensorNames(
        _DECODER.layers,
        _DECODER.outer | _biased(output_norm="model.final_layernorm", output="lm_head"),
        _biased(
            **_QKV,
            attn_norm="input_layernorm",
            attn_output="self_attn.dense",
            ffn_up="mlp.fc1",
            ffn_down="mlp.fc2",
        ),
    ),
    "phi3": _DECODER.plus(_NORMS, _weights(attn_qkv="self_attn.qkv_proj"), _FUSED_MLP),
    "granitemoe": _DECODER.plus(
        _NORMS | _ATTENTION | _experts("block_sparse_moe.experts"),
        _weights(ffn_gate_inp="block_sparse_moe.router.layer"),
    ),
    "glm4_moe": _DECODER.plus(
        _LATE_NORMS | _biased(**_QKV) | _HEAD_NORMS | _weights(**_MLP) | _EXPERTS,
        _shared_expert("mlp.shared_experts"),
        _weights(
            **{f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")}
        ),
        _weights(
            **{f"nextn.shared_head_{name}": f"shared_head.{name}" for name in ("head", "norm")}
        ),
        {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"},
    ),
    "qwen3_5_text": _DECODER.plus(
        _LATE_NORMS | _weights(**_QKV, **_MLP) | _HEAD_NORMS,
        _weights(
            attn_qkv="linear_attn.in_proj_qkv",
            attn_gate="linear_attn.in_proj_z",
            ssm_alpha="linear_attn.in_proj_a",
            ssm_beta="linear_attn.in_proj_b",
            ssm_conv1d="linear_attn.conv1d",
            ssm_norm="linear_attn.norm",
            ssm_out="linear_attn.out_proj",
        ),
        {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"},
    ),
    "gpt2": TensorNames(
        "h",
        _weights(token_embd="wte", position_embd="wpe", output="lm_head")
        | _biased(output_norm="ln_f"),
        _biased(
            attn_norm="ln_1",
            attn_qkv="attn.c_attn",
            attn_output="attn.c_proj",
            ffn_norm="ln_2",
            ffn_up="mlp.c_fc",
            ffn_down="mlp.c_proj",
        ),
    ),
    "gpt_neox": TensorNames(
        "gpt_neox.layers",
        _weights(token_embd="gpt_neox.embed_in", output="embed_out")
        | _biased(output_norm="gpt_neox.final_layer_norm"),
        _biased(
            attn_norm="input_layernorm",
            attn_qkv="attention.query_key_value",
            attn_output="attention.dense",
            ffn_norm="post_attention_layernorm",
            ffn_up="mlp.dense_h_to_4h",
            ffn_down="mlp.dense_4h_to_h",
        ),
    ),
    "bert": TensorNames(
        "encoder.layer",
        _weights(
            token_embd="embeddings.word_embeddings",
            position_embd="embeddings.position_embeddings",
            token_types="embeddings.token_type_embeddings",
        )
        | _biased(token_embd_norm="embeddings.LayerNorm")
        | _biased(**{"cls": "bert.pooler.dense", "cls.output": "classifier"}),
        _biased(
            attn_q="attention.self.query",
            attn_k="attention.self.key",
            attn_v="attention.self.value",
            attn_output="attention.output.dense",
            attn_output_norm="attention.output.LayerNorm",
            ffn_up="intermediate.dense",
            ffn_down="output.dense",
            layer_output_norm="output.LayerNorm",
        ),
    ),
}
