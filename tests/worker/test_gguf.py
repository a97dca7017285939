"""Models from GGUF files, against transformers on the checkpoints that they were made from."""

import functools
import math

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from onward_protocol import OnwardError
from onward_protocol.hub.model_files import ModelFiles
from onward_worker.kernels.quantized import QuantizedMatrix
from onward_worker.weights.readers.gguf import read_gguf
from tests.checkpoints import save_tiny
from tests.gguf_files import convert, dequantized, quantized, write, write_stub
from tests.worker.agreement import all_logits, expected_logits, reference
from tests.worker.batches import load
from tests.worker.hybrid import save_tiny_hybrid
from tests.worker.moe import save_moe

Q8_0, NVFP4 = gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.NVFP4


def tiny(kind, **options):
    kind = getattr(transformers, kind if kind.endswith("Model") else f"{kind}ForCausalLM")
    return functools.partial(save_tiny, kind=kind, **options)


def scaled(kind, factor, **others):
    return {"rope_type": kind, "factor": factor, "rope_theta": 5e4} | others


def scaling(kind, factor):
    return {"rope.scaling.type": kind, "rope.scaling.factor": factor, "rope.freq_base": 5e4}


ORIGINAL = {"original_max_position_embeddings": 256}
GRANITE = {"embedding_multiplier": 2.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1}
GRANITE_KEYS = {"embedding_scale": 2.0, "residual_scale": 0.4, "attention.scale": 0.1}
GEMMA_ROPES = {"full_attention": scaled("linear", 8.0), "sliding_attention": {"rope_theta": 1e4}}
CASES = {
    "llama": (tiny("Llama", attention_bias=True, mlp_bias=True, head_dim=32), {}),
    "qwen2": (
        tiny("Qwen2", rope_parameters=scaled("yarn", 4.0, **ORIGINAL), tie_word_embeddings=True),
        scaling("yarn", 4.0) | {"rope.scaling.original_context_length": 256},
    ),
    "qwen2vl": (tiny("Qwen2"), {"rope.dimension_sections": [2, 3, 3, 0]}),
    "qwen3": (tiny("Qwen3", head_dim=32), {}),
    "qwen3moe": (
        tiny(
            "Qwen3Moe",
            num_experts=11,
            num_experts_per_tok=2,
            moe_intermediate_size=32,
            norm_topk_prob=True,
        ),
        {},
    ),
    "gemma3": (
        tiny(
            "Gemma3",
            num_hidden_layers=7,
            head_dim=32,
            query_pre_attn_scalar=32,
            sliding_window=16,
            rope_parameters=GEMMA_ROPES,
        ),
        scaling("linear", 8.0) | {"attention.sliding_window": 16},
    ),
    "granite": (
        tiny("Granite", logits_scaling=2.0, **GRANITE),
        GRANITE_KEYS | {"logit_scale": 2.0, "attention.head_count_kv": [2, 2], "ssm.state_size": 8},
    ),
    "granitemoe": (
        functools.partial(save_moe, family="GraniteMoe", **GRANITE),
        GRANITE_KEYS | {"logit_scale": 1.0},
    ),
    "gpt2": (tiny("GPT2LMHeadModel"), {"feed_forward_length": 256, "attention.head_count_kv": 4}),
    "glm4moe": (
        functools.partial(save_moe, family="Glm4Moe"),
        {"rope.dimension_count": 8, "leading_dense_block_count": 1, "expert_shared_count": 2}
        | {"expert_weights_scale": 1.5, "expert_weights_norm": True, "expert_gating_func": 2}
        | {"expert_group_count": 3, "expert_group_used_count": 2},
    ),
    "qwen35": (
        functools.partial(save_tiny_hybrid, linear_num_value_heads=6, linear_value_head_dim=16),
        {"full_attention_interval": 2, "rope.dimension_count": 8, "ssm.conv_kernel": 4}
        | {
            "ssm.state_size": 24,
            "ssm.group_count": 2,
            "ssm.time_step_rank": 6,
            "ssm.inner_size": 96,
        },
    ),
    "llama with experts": (tiny("Mixtral", num_local_experts=3), {"rope.freq_base": 1e6}),
    "olmo2": (tiny("Olmo2"), {}),
    "phi3": (tiny("Phi3", pad_token_id=0), {"attention.sliding_window": 0}),
    "smollm3": (tiny("SmolLM3", num_hidden_layers=4, pad_token_id=0), {"rope.freq_base": 2e6}),
}
WINDOWS = {"num_hidden_layers": 4, "sliding_window": 16}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2}
GROWING = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
THETA = {"rope.freq_base": 5e5}
FALLBACK_CASES = {
    "arcee": (tiny("Arcee"), {}),
    "command-r": (tiny("Cohere", logit_scale=0.5, use_qk_norm=True), THETA | {"logit_scale": 0.5}),
    "ernie4_5": (tiny("Ernie4_5", head_dim=32), THETA),
    "exaone4": (tiny("Exaone4", **WINDOWS), {"attention.sliding_window": 16}),
    "gemma": (tiny("Gemma", head_dim=32), {}),
    "glm4": (tiny("Glm4", head_dim=16, pad_token_id=0), {"rope.dimension_count": 8}),
    "gptneox": (
        tiny("GPTNeoX", use_parallel_residual=False, rotary_pct=1.0),
        {"use_parallel_residual": False, "attention.head_count_kv": 4},
    ),
    "hunyuan-dense": (tiny("HunYuanDenseV1", head_dim=16), {}),
    "mistral3": (
        tiny(
            "Ministral3",
            head_dim=16,
            rope_parameters=scaled("yarn", 4.0, original_max_position_embeddings=32, **GROWING),
        ),
        scaling("yarn", 4.0)
        | {"rope.scaling.original_context_length": 32, "rope.scaling.yarn_log_multiplier": 1.0}
        | {"attention.temperature_scale": 0.5},
    ),
    "olmo": (
        tiny("Olmo", clip_qkv=0.25),
        {"attention.clamp_kqv": 0.25, "attention.layer_norm_epsilon": 1e-5},
    ),
    "olmo2 with windows": (tiny("Olmo3", **WINDOWS), THETA | {"attention.sliding_window": 16}),
    "olmoe": (tiny("Olmoe", **EXPERTS), {}),
    "phi2": (tiny("Phi"), {"rope.dimension_count": 8}),
    "qwen2moe": (
        tiny("Qwen2Moe", moe_intermediate_size=32, shared_expert_intermediate_size=64, **EXPERTS),
        {"expert_shared_feed_forward_length": 64},
    ),
    "seed_oss": (tiny("SeedOss", head_dim=32), {}),
    "stablelm": (tiny("StableLm"), {"rope.dimension_count": 4, "use_parallel_residual": True}),
    "starcoder2": (tiny("Starcoder2"), {}),
}
"""More of those that run through transformers' code, on the same kernels as those above."""


def save(folder, case, **options):
    """The metadata and tensors, and a function that writes them."""
    (make, keys), architecture = (CASES | FALLBACK_CASES)[case], case.split()[0]
    make(folder, vocab_size=300, dtype=torch.float32, **options)
    metadata, tensors = convert(folder, architecture, keys)
    return (
        metadata,
        tensors,
        lambda *given, name="model": write(folder / f"{name}.gguf", architecture, *given),
    )


def logits(path):
    return all_logits(load(path, device="portable", dtype="float32"))


def read(path):
    loaded = {name: own.load() for name, own in read_gguf(ModelFiles(path).gguf).items()}
    return {n: t.dequantize() if isinstance(t, QuantizedMatrix) else t for n, t in loaded.items()}


def assert_same_tensors(first, second):
    torch.testing.assert_close(read(first), read(second), rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES | FALLBACK_CASES)
def test_logits_are_those_of_transformers(tmp_path, case):
    metadata, tensors, written = save(tmp_path, case)
    np.testing.assert_allclose(
        logits(written(metadata, tensors)), expected_logits(tmp_path), atol=1e-4
    )
    codes = quantized(tensors, "Q4_1")
    assert_same_tensors(
        written(metadata, codes), written(metadata, dequantized(codes), name="floats")
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_cpu_kernels_run_the_codes(tmp_path, case):
    metadata, tensors, written = save(tmp_path, case)
    path = written(metadata, quantized(tensors, "Q4_0"))
    np.testing.assert_allclose(all_logits(load(path)), logits(path), atol=0.1)


@pytest.mark.parametrize("case", ["llama", "gemma3"])
def test_transformers_reads_these_files_as_we_write_them(tmp_path, case):
    metadata, tensors, written = save(tmp_path, case, head_dim=16)
    model, path = reference(str(tmp_path)), written(metadata, tensors)
    theirs = load_gguf_checkpoint(path, return_tensors=True, model_to_load=model)["tensors"]
    torch.testing.assert_close(read(path), theirs)


def test_llama_3_has_its_scaling_as_a_tensor(tmp_path):
    rope = scaled("llama3", 8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
    metadata, tensors, written = save(tmp_path, "llama", rope_parameters=rope)
    stretched, _ = ROPE_INIT_FUNCTIONS["llama3"](transformers.AutoConfig.from_pretrained(tmp_path))
    tensors["rope_freqs.weight"] = (5e4 ** -(torch.arange(16) / 16) / stretched).numpy()
    path = written(metadata | {"llama.rope.freq_base": 5e4}, tensors)
    np.testing.assert_allclose(logits(path), expected_logits(tmp_path), atol=1e-4)


@pytest.mark.parametrize(
    ("case", "fused", "parts"),
    [
        ("llama", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        ("qwen3moe", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
        ("qwen35", "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
        ("qwen35", "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
    ],
)
def test_fused_tensors(tmp_path, case, fused, parts):
    metadata, tensors, written = save(tmp_path, case)
    apart = written(metadata, quantized(tensors, "Q8_0"), name="apart")
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        pieces = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], fused)] = np.concatenate(pieces, int("exps" in fused))
    assert_same_tensors(written(metadata, quantized(tensors, "Q8_0")), apart)


def test_an_mtp_layer_gets_the_names_of_its_checkpoint(tmp_path):
    metadata, tensors, written = save(tmp_path, "glm4moe")
    tensors["blk.2.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)
    for norm in ("enorm", "hnorm", "shared_head_norm"):
        tensors[f"blk.2.nextn.{norm}.weight"] = np.ones(64, np.float32)
    path = written(metadata | {"glm4moe.nextn_predict_layers": 1}, tensors)
    assert ModelFiles(path).gguf.config["num_hidden_layers"] == 2
    added = {
        f"model.layers.2.{n}.weight" for n in ("eh_proj", "enorm", "hnorm", "shared_head.norm")
    }
    assert set(read(path)) == {*load_file(tmp_path / "model.safetensors"), *added}


def test_nvfp4_has_a_factor_for_each_expert(tmp_path):
    metadata, tensors, written = save(tmp_path, "qwen3moe")
    blocks = np.random.default_rng(0).integers(100, size=(11, 32, 36), dtype=np.uint8)
    factors, name = 2 ** -np.arange(11, dtype=np.float32), "blk.0.ffn_up_exps"
    floats = {f"{name}.weight": gguf.dequantize(blocks, NVFP4) * factors[:, None, None]}
    codes = {
        f"{name}.weight": (blocks, NVFP4),
        f"{name}.scale": factors,
        f"{name}.input_scale": factors,
    }
    assert_same_tensors(
        written(metadata, tensors | codes), written(metadata, tensors | floats, name="floats")
    )


def test_gemma_27b_scales_queries_by_its_width(tmp_path):
    norms = {f"blk.{i}.attn_norm.weight": np.ones(32, np.float32) for i in range(62)}
    for layers, scalar in ((61, 8), (62, 16)):
        keys = {"gemma3.block_count": layers, "gemma3.attention.key_length": 8}
        path = write_stub(tmp_path / "model.gguf", keys, norms, "gemma3")
        assert ModelFiles(path).gguf.config["query_pre_attn_scalar"] == scalar


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.0.attn_q_norm.weight": ones(16)}, "attn_q_norm.weight.*no such tensor"),
        ({"blk.0.attn_norm.bias": ones(32)}, "attn_norm.bias.*no such tensor"),
        ({"blk.1.attn_norm.weight": ones(32)}, "block_count leaves out"),
        ({"blk.0.attn_q.weight": ones(32, 32, dtype=np.int8)}, "its type, I8"),
        ({"blk.0.attn_q.weight": ones(30, 32)}, "not whole heads"),
        ({"blk.0.attn_qkv.weight": ones(90, 32)}, "90 rows do not fit"),
        ({"blk.0.attn_qkv.weight": ones(96, 32), "blk.0.attn_v.weight": ones(32, 32)}, "both"),
        ({"blk.0.attn_v.weight": ones(2, 32, 32)}, r"shape \(2, 32, 32\)"),
        ({"blk.0.attn_v.weight": ones(32, 32), "blk.0.attn_v.scale": ones(32)}, "one F32"),
        ({"blk.0.attn_norm.weight": (gguf.quantize(ones(32), Q8_0), Q8_0)}, "a vector"),
        ({}, "has no tensor model.layers.0.input_layernorm.weight"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(tmp_path, tensors, message):
    with pytest.raises(OnwardError, match=message):
        logits(write_stub(tmp_path / "model.gguf", tensors=tensors))


@pytest.mark.parametrize("case", ["granitemoe", "qwen35"])
def test_a_damaged_header_is_refused_or_still_reads(tmp_path, case):
    metadata, tensors, written = save(tmp_path, case, num_hidden_layers=3)
    path, random = written(metadata, quantized(tensors, "Q4_0")), np.random.default_rng(0)
    content = np.memmap(path, mode="r+")
    end = min(tensor.offset for tensor in ModelFiles(path).gguf.tensors.values())
    refused = 0
    for place in random.integers(end, size=250):
        before, content[place] = content[place], random.choice([0, 1, 2, 48, 49, 127, 255])
        try:
            for tensor in read_gguf(ModelFiles(path).gguf).values():
                assert math.prod(tensor.shape) <= 2 * len(content)
        except OnwardError:
            refused += 1
        content[place] = before
    assert refused > 50
