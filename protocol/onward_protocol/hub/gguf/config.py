"""A GGUF file's config.json, with the values that llama.cpp assumes where the file has none."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gguf import ExpertGatingFuncType

from onward_protocol.hub.gguf.header import GgufTensor
from onward_protocol.hub.gguf.metadata import GgufMetadata
from onward_protocol.hub.gguf.rope import read_rope

Config = dict[str, Any]
Tensors = Mapping[str, GgufTensor]

_GEMMA_27B_LAYERS = 62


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
    fields = _named(architecture.name, architecture.model_type) | _sizes(metadata, own, tensors)
    for step in architecture.steps:
        fields |= step(own, tensors, fields)
    own.ignore("vocab_size", "pooling_type", "tensor_data_layout", "rope.scaling.finetuned")
    own.ignore("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon")
    own.refuse_unread()
    return fields


def _named(name: str, model_type: str) -> Config:
    return {"architectures": [name], "model_type": model_type}


def _has(tensors: Tensors, ending: str) -> bool:
    return any(name.endswith(ending) for name in tensors)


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
    biases = {n.split(".")[-2] for n in tensors if n.endswith(".bias") and "norm" not in n}
    if "attention.layer_norm_epsilon" in own and "attention.layer_norm_rms_epsilon" not in own:
        epsilon = own.require("attention.layer_norm_epsilon", float)
    else:
        epsilon = own.require("attention.layer_norm_rms_epsilon", float)
    rope = read_rope(own, tensors, config["head_dim"], config["max_position_embeddings"])
    return {
        **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "norm_epsilon"), epsilon),
        "attention_bias": any(name.startswith("attn_") for name in biases),
        "mlp_bias": any(name.startswith("ffn_") for name in biases),
        "use_bias": bool(biases),
        "use_qk_norm": _has(tensors, "attn_q_norm.weight"),
        "rope_parameters": rope,
        # Without these, transformers' classes would take the ids of some other vocabulary.
        "bos_token_id": None,
        "pad_token_id": None,
    }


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
    return _named("MixtralForCausalLM", "mixtral") | _experts(own, tensors, config)


def _unnormalized_experts(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    return {
        "num_experts": config["num_local_experts"],
        "norm_topk_prob": False,
        "shared_expert_intermediate_size": own.get(
            "expert_shared_feed_forward_length", config["intermediate_size"]
        ),
    }


def _ministral3(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    """It is a Llama, unless its queries grow with their position."""
    if not (growth := own.get("attention.temperature_scale", 0.0)):
        return {}
    rope = config["rope_parameters"] | {"llama_4_scaling_beta": growth}
    return _named("Ministral3ForCausalLM", "ministral3") | {"rope_parameters": rope}


def _text_only(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    """A text token's time, height and width are all its position: plain RoPE."""
    own.ignore("rope.dimension_sections", "rope.section_order")
    return {}


def _windows(own: GgufMetadata, config: Config, period: int) -> Config:
    """Unless the file says, every `period`th layer sees the whole context."""
    window = own.get("attention.sliding_window", 0)
    if own.is_array(key := "attention.sliding_window_pattern"):
        slides = _by_layer(own, key, config)
    else:
        period = own.get(key, period)
        slides = [not period or (n + 1) % period != 0 for n in range(config["num_hidden_layers"])]
    return {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if s and window else "full_attention" for s in slides],
    }


def _unscaled_in_windows(own: GgufMetadata, config: Config, theta: float) -> Config:
    local = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", theta)}
    ropes = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    return {"rope_parameters": ropes}


def _gemma3(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    # The file does not have the scale of the queries, so llama.cpp goes by the number of layers.
    is_27b = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
    by_width = config["hidden_size"] // config["num_attention_heads"]
    return {
        "query_pre_attn_scalar": by_width if is_27b else config["head_dim"],
        **_windows(own, config, period=6),
        **_unscaled_in_windows(own, config, theta=1e4),
    }


def _olmo(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    return {"clip_qkv": own.get("attention.clamp_kqv", 0.0) or None}


def _olmo3(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    """It shares OLMo 2's name."""
    if not own.get("attention.sliding_window", 0):
        return {}
    return {
        **_named("Olmo3ForCausalLM", "olmo3"),
        **_windows(own, config, period=4),
        **_unscaled_in_windows(own, config, theta=config["rope_parameters"]["rope_theta"]),
    }


def _exaone4(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    return _windows(own, config, period=4)


def _command_r(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    return {"logit_scale": own.get("logit_scale", 0.0) or 1.0}


def _gpt_neox(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    return {"use_parallel_residual": own.require("use_parallel_residual", bool)}


def _stablelm(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    own.ignore("use_parallel_residual")  # The converter's default is wrong: the tensors show it.
    return {
        "use_parallel_residual": not _has(tensors, "ffn_norm.weight"),
        "use_qkv_bias": config["attention_bias"],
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
    types = tensors.get("token_types.weight")
    return {
        "layer_norm_eps": own.require("attention.layer_norm_epsilon", float),
        "type_vocab_size": types.rows if types else 1,
    }


def _reranker(own: GgufMetadata, tensors: Tensors, config: Config) -> Config:
    own.ignore("classifier.output_labels")
    if (scores := tensors.get("cls.output.weight")) is None:
        return {}
    if "cls.weight" not in tensors:
        raise own.fault(
            "llama.cpp's converter left out this reranker's pooler, so its scores would be wrong: "
            "use the original checkpoint"
        )
    return _named("BertForSequenceClassification", "bert") | {"num_labels": scores.rows}


class _GgufArchitecture(NamedTuple):
    name: str
    model_type: str
    steps: list[Callable[[GgufMetadata, Tensors, Config], Config]]
    """Each adds to the fields of those before it."""


_ARCHITECTURES = {
    "arcee": _GgufArchitecture("ArceeForCausalLM", "arcee", [_decoder]),
    "bert": _GgufArchitecture("BertModel", "bert", [_bert, _reranker]),
    "command-r": _GgufArchitecture("CohereForCausalLM", "cohere", [_decoder, _command_r]),
    "ernie4_5": _GgufArchitecture("Ernie4_5ForCausalLM", "ernie4_5", [_decoder]),
    "exaone4": _GgufArchitecture("Exaone4ForCausalLM", "exaone4", [_decoder, _exaone4]),
    "gemma": _GgufArchitecture("GemmaForCausalLM", "gemma", [_decoder]),
    "gemma3": _GgufArchitecture("Gemma3ForCausalLM", "gemma3_text", [_decoder, _gemma3]),
    "glm4": _GgufArchitecture("Glm4ForCausalLM", "glm4", [_decoder]),
    "glm4moe": _GgufArchitecture("Glm4MoeForCausalLM", "glm4_moe", [_decoder, _experts, _glm4_moe]),
    "gpt2": _GgufArchitecture("GPT2LMHeadModel", "gpt2", [_gpt2]),
    "gptneox": _GgufArchitecture("GPTNeoXForCausalLM", "gpt_neox", [_decoder, _gpt_neox]),
    "granite": _GgufArchitecture("GraniteForCausalLM", "granite", [_decoder, _granite]),
    "granitemoe": _GgufArchitecture(
        "GraniteMoeForCausalLM", "granitemoe", [_decoder, _granite, _experts]
    ),
    "hunyuan-dense": _GgufArchitecture("HunYuanDenseV1ForCausalLM", "hunyuan_v1_dense", [_decoder]),
    "llama": _GgufArchitecture("LlamaForCausalLM", "llama", [_decoder, _mixtral]),
    "mistral3": _GgufArchitecture("LlamaForCausalLM", "llama", [_decoder, _ministral3]),
    "olmo": _GgufArchitecture("OlmoForCausalLM", "olmo", [_decoder, _olmo]),
    "olmo2": _GgufArchitecture("Olmo2ForCausalLM", "olmo2", [_decoder, _olmo3]),
    "olmoe": _GgufArchitecture(
        "OlmoeForCausalLM", "olmoe", [_decoder, _olmo, _experts, _unnormalized_experts]
    ),
    "phi2": _GgufArchitecture("PhiForCausalLM", "phi", [_decoder]),
    "phi3": _GgufArchitecture("Phi3ForCausalLM", "phi3", [_decoder, _phi3]),
    "qwen2": _GgufArchitecture("Qwen2ForCausalLM", "qwen2", [_decoder]),
    "qwen2moe": _GgufArchitecture(
        "Qwen2MoeForCausalLM", "qwen2_moe", [_decoder, _experts, _unnormalized_experts]
    ),
    "qwen2vl": _GgufArchitecture("Qwen2ForCausalLM", "qwen2", [_decoder, _text_only]),
    "qwen3": _GgufArchitecture("Qwen3ForCausalLM", "qwen3", [_decoder]),
    "qwen35": _GgufArchitecture(
        "Qwen3_5ForCausalLM", "qwen3_5_text", [_decoder, _text_only, _qwen3_5]
    ),
    "qwen3moe": _GgufArchitecture("Qwen3MoeForCausalLM", "qwen3_moe", [_decoder, _experts]),
    "seed_oss": _GgufArchitecture("SeedOssForCausalLM", "seed_oss", [_decoder]),
    "smollm3": _GgufArchitecture("SmolLM3ForCausalLM", "smollm3", [_decoder, _smollm3]),
    "stablelm": _GgufArchitecture("StableLmForCausalLM", "stablelm", [_decoder, _stablelm]),
    "starcoder2": _GgufArchitecture("Starcoder2ForCausalLM", "starcoder2", [_decoder]),
}
