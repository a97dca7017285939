"""A GGUF file's config.json, with the values that llama.cpp assumes where the file has none."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gguf import ExpertGatingFuncType, GGMLQuantizationType

from onward_protocol.hub.gguf.header import GgufTensor
from onward_protocol.hub.gguf.metadata import GgufMetadata

Config = dict[str, Any]
Tensors = Mapping[str, GgufTensor]

_GEMMA_27B_LAYERS = 62
_YARN_FIELDS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
}


def derive_config(metadata: GgufMetadata, tensors: Tensors) -> Config:
    if metadata.get("general.type", "model") != "model":
        raise metadata.unsupported("general.type", "give the file of the language model itself")
    if (name := metadata.require("general.architecture", str)) not in _ARCHITECTURES:
        known = ", ".join(sorted(_ARCHITECTURES))
        raise metadata.unsupported("general.architecture", f"onward runs GGUF files of {known}")
    for key in metadata.keys():  # noqa: SIM118
        if "hadamard" in key:
            raise metadata.unsupported(key, "onward does not rotate activations")
    architecture, own = _ARCHITECTURES[name], metadata.section(name)
    config = {"architectures": [architecture.name], "model_type": architecture.model_type}
    fields = config | _sizes(metadata, own, tensors)
    for step in architecture.steps:
        fields |= step(own, tensors, fields)
    own.ignore("vocab_size", "pooling_type", "tensor_data_layout", "rope.scaling.finetuned")
    own.ignore("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon")
    own.refuse_unread()
    return fields


def _sizes(metadata: GgufMetadata, own: GgufMetadata, tensors: Tensors) -> Config:
    if "token_embd.weight" not in tensors:
        raise own.fault("it has no tensor token_embd.weight")
    rows = tensors["token_embd.weight"].rows
    if (tokens := metadata.count_strings("tokenizer.ggml.tokens")) > rows:
        raise own.fault(f"it has {tokens} tokens, but only {rows} embeddings")
    predictors = own.get("nextn_predict_layers", 0)
    layers = own.require("block_count", int) - predictors
    if not 0 < layers <= len(tensors):
        raise own.unsupported("block_count", f"the file has {len(tensors)} tensors")
    width, heads = own.require("embedding_length", int), own.require("attention.head_count", int)
    head_dim = own.get("attention.key_length", width // max(heads, 1))
    if min(width, heads, head_dim) < 1:
        raise own.fault(f"it has a width of {width}, in {heads} heads of {head_dim}")
    if own.get("attention.value_length", head_dim) != head_dim:
        raise own.unsupported("attention.value_length", "it must equal the length of the keys")
    return {
        "vocab_size": rows,
        "hidden_size": width,
        "intermediate_size": own.require("feed_forward_length", int),
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": predictors,
        "num_attention_heads": heads,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": own.require("context_length", int),
        "tie_word_embeddings": "output.weight" not in tensors,
    }


def _decoder(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    if not own.get("attention.causal", True):
        raise own.unsupported("attention.causal", "a decoder's attention must be causal")
    biases = {name.split(".")[-2] for name in tensors if name.endswith(".bias")}
    return {
        "rms_norm_eps": own.require("attention.layer_norm_rms_epsilon", float),
        "attention_bias": any(name.startswith("attn_") for name in biases),
        "mlp_bias": any(name.startswith("ffn_") for name in biases),
        "rope_parameters": _rope(own, tensors, config),
        # Without these, transformers' classes would take the ids of some other vocabulary.
        "bos_token_id": None,
        "pad_token_id": None,
    }


def _rope(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    rope: Config = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 1e4)}
    head_dim = config["head_dim"]
    if (rotated := own.get("rope.dimension_count", head_dim)) != head_dim:
        rope["partial_rotary_factor"] = rotated / head_dim
    kind = own.get("rope.scaling.type", "linear")
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear", 0.0)) or 1.0
    original = own.get("rope.scaling.original_context_length", config["max_position_embeddings"])
    scalings: list[Config] = []
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise own.unsupported("rope.scaling.type", "onward knows linear, yarn and longrope")
    if kind == "linear" and factor != 1:
        scalings.append({"rope_type": kind, "factor": factor})
    if kind == "yarn":
        given = {f: own.get(f"rope.scaling.{key}", 0.0) for key, f in _YARN_FIELDS.items()}
        yarn = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
        yarn["truncate"] = own.get("rope.scaling.yarn_truncate", True)
        scalings.append(yarn | {field: value for field, value in given.items() if value})
    if "rope_freqs.weight" in tensors:
        factors = _factors(own, tensors, "rope_freqs", rotated)
        scalings.append({"rope_type": "per_frequency", "factors": factors})
    if kind == "longrope" or "rope_factors_long.weight" in tensors:
        longrope = {"rope_type": "longrope", "original_max_position_embeddings": original}
        longrope["attention_factor"] = own.get("rope.scaling.attn_factor", 1.0)
        for reach in ("short", "long"):
            longrope[f"{reach}_factor"] = _factors(own, tensors, f"rope_factors_{reach}", rotated)
        scalings.append(longrope)
    if scalings[1:]:
        raise own.fault(f"it scales RoPE twice: {' and '.join(s['rope_type'] for s in scalings)}")
    return rope | next(iter(scalings), {})


def _factors(own: GgufMetadata, tensors: Tensors, name: str, rotated: int) -> list[float]:
    tensor = tensors.get(f"{name}.weight")
    if not tensor or (tensor.type, tensor.shape) != (GGMLQuantizationType.F32, (rotated // 2,)):
        raise own.fault(f"{name}.weight must hold {rotated // 2} numbers of type F32")
    return list(tensor.read_rows(0, 1)[0].view("<f4").tolist())


def _by_layer(own: GgufMetadata, key: str, config: Config) -> list[bool]:
    layers = own.numbers(key, own.require("block_count", int))
    return [bool(flag) for flag in layers[: config["num_hidden_layers"]]]


def _experts(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    own.ignore("expert_shared_feed_forward_length")  # Their tensors show any shared experts.
    return {
        "num_local_experts": own.require("expert_count", int),
        "num_experts_per_tok": own.require("expert_used_count", int),
        "moe_intermediate_size": own.get("expert_feed_forward_length", config["intermediate_size"]),
        "norm_topk_prob": True,
    }


def _mixtral(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    """It shares Llama's name."""
    if not own.get("expert_count", 0):
        return {}
    if config["attention_bias"] or config["mlp_bias"]:
        raise own.fault("it has biases, which Mixtral does not")
    names = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
    return names | _experts(own, tensors, config)


def _text_only(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    """A text token's time, height and width are all its position: plain RoPE."""
    own.ignore("rope.dimension_sections", "rope.section_order")
    return {}


def _gemma3(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    layers, window = config["num_hidden_layers"], own.get("attention.sliding_window", 0)
    if own.is_array(key := "attention.sliding_window_pattern"):
        slides = _by_layer(own, key, config)
    else:
        period = own.get(key, 6)
        slides = [not period or (layer + 1) % period != 0 for layer in range(layers)]
    local = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 1e4)}
    # The file does not have the scale of the queries, so llama.cpp goes by the number of layers.
    by_width = config["hidden_size"] // config["num_attention_heads"]
    return {
        "query_pre_attn_scalar": by_width if layers == _GEMMA_27B_LAYERS else config["head_dim"],
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if s and window else "full_attention" for s in slides],
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local,
        },
    }


def _granite(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    if not own.get("rope.scaling.finetuned", True):
        raise own.unsupported("rope.scaling.finetuned", "in Granite, that turns RoPE off")
    # Granite 4.0 has these even if all its layers are attention and a dense MLP.
    own.ignore(*(key for key in own.keys() if key.startswith("ssm.")))  # noqa: SIM118
    own.ignore("expert_shared_feed_forward_length")
    return {
        "embedding_multiplier": own.get("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": own.get("residual_scale", 0.0) or 1.0,
        "attention_multiplier": own.get("attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "logits_scaling": own.require("logit_scale", float),
    }


def _glm4_moe(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    if own.get("expert_gating_func", 0) not in (0, ExpertGatingFuncType.SIGMOID):
        raise own.unsupported("expert_gating_func", "the router must use a sigmoid")
    return {
        "partial_rotary_factor": config["rope_parameters"].get("partial_rotary_factor", 1.0),
        "use_qk_norm": any(name.endswith("attn_q_norm.weight") for name in tensors),
        "first_k_dense_replace": own.get("leading_dense_block_count", 0),
        "n_shared_experts": own.require("expert_shared_count", int),
        "norm_topk_prob": own.get("expert_weights_norm", False),
        "routed_scaling_factor": own.get("expert_weights_scale", 0.0) or 1.0,
        "n_group": own.get("expert_group_count", 0) or 1,
        "topk_group": own.get("expert_group_used_count", 0) or 1,
    }


def _qwen3_5(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    value_heads, layer_types = own.require("ssm.time_step_rank", int), None
    if (key := "attention.recurrent_layers") in own:
        recurrent = _by_layer(own, key, config)
        layer_types = ["linear_attention" if flag else "full_attention" for flag in recurrent]
    return {
        "partial_rotary_factor": config["rope_parameters"].get("partial_rotary_factor", 1.0),
        "layer_types": layer_types,
        "full_attention_interval": own.get("full_attention_interval", 4),
        "linear_num_key_heads": own.require("ssm.group_count", int),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": own.require("ssm.state_size", int),
        "linear_value_head_dim": own.require("ssm.inner_size", int) // max(value_heads, 1),
        "linear_conv_kernel_dim": own.require("ssm.conv_kernel", int),
    }


def _phi3(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    context = config["max_position_embeddings"]
    return {
        "sliding_window": own.get("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": own.get(
            "rope.scaling.original_context_length", context
        ),
    }


def _smollm3(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    if (key := "attention.rope_pattern") not in own:
        return {}
    return {"no_rope_layers": list(map(int, _by_layer(own, key, config)))}


def _gpt2(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    return {
        "n_embd": config["hidden_size"],
        "n_inner": config["intermediate_size"],
        "n_layer": config["num_hidden_layers"],
        "n_head": config["num_attention_heads"],
        "n_positions": config["max_position_embeddings"],
        "layer_norm_epsilon": own.require("attention.layer_norm_epsilon", float),
    }


def _bert(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    """RoBERTa too, since the converter drops its unused positions."""
    if own.get("attention.causal", False):
        raise own.unsupported("attention.causal", "an encoder's attention must not be causal")
    own.ignore("classifier.output_labels")  # Its tensors show a classifier.
    types = tensors.get("token_types.weight")
    return {
        "layer_norm_eps": own.require("attention.layer_norm_epsilon", float),
        "type_vocab_size": types.rows if types else 1,
    }


class _GgufArchitecture(NamedTuple):
    name: str
    model_type: str
    steps: list[Callable[[GgufMetadata, Tensors, Config], Config]]
    """Each adds to the fields of those before it."""


_ARCHITECTURES = {
    "bert": _GgufArchitecture("BertModel", "bert", [_bert]),
    "gemma3": _GgufArchitecture("Gemma3ForCausalLM", "gemma3_text", [_decoder, _gemma3]),
    "glm4moe": _GgufArchitecture("Glm4MoeForCausalLM", "glm4_moe", [_decoder, _experts, _glm4_moe]),
    "gpt2": _GgufArchitecture("GPT2LMHeadModel", "gpt2", [_gpt2]),
    "granite": _GgufArchitecture("GraniteForCausalLM", "granite", [_decoder, _granite]),
    "granitemoe": _GgufArchitecture(
        "GraniteMoeForCausalLM", "granitemoe", [_decoder, _granite, _experts]
    ),
    "llama": _GgufArchitecture("LlamaForCausalLM", "llama", [_decoder, _mixtral]),
    "mistral3": _GgufArchitecture("LlamaForCausalLM", "llama", [_decoder]),
    "olmo2": _GgufArchitecture("Olmo2ForCausalLM", "olmo2", [_decoder]),
    "phi3": _GgufArchitecture("Phi3ForCausalLM", "phi3", [_decoder, _phi3]),
    "qwen2": _GgufArchitecture("Qwen2ForCausalLM", "qwen2", [_decoder]),
    "qwen2vl": _GgufArchitecture("Qwen2ForCausalLM", "qwen2", [_decoder, _text_only]),
    "qwen3": _GgufArchitecture("Qwen3ForCausalLM", "qwen3", [_decoder]),
    "qwen35": _GgufArchitecture(
        "Qwen3_5ForCausalLM", "qwen3_5_text", [_decoder, _text_only, _qwen3_5]
    ),
    "qwen3moe": _GgufArchitecture("Qwen3MoeForCausalLM", "qwen3_moe", [_decoder, _experts]),
    "smollm3": _GgufArchitecture("SmolLM3ForCausalLM", "smollm3", [_decoder, _smollm3]),
}
