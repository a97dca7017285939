"""A checkpoint may scale a channel up in one tensor and down in the next, at no cost."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from bench.accuracy import Reference
from onward_protocol.hub.model_files import ModelFiles
from onward_worker.kernels import cpu
from tests.checkpoints import SMOL_135M, save_tiny
from tests.worker.agreement import all_logits, expected_logits
from tests.worker.batches import load

TINY = {
    "Llama": {"attention_bias": True, "mlp_bias": True},
    "Qwen3": {"head_dim": 16},
    "Qwen3Moe": {"head_dim": 16, "num_experts": 2, "num_experts_per_tok": 2},
    "SmolLM3": {"pad_token_id": 0},  # It has no family, and so runs through transformers' code.
}


def few(factor):
    def factors(count):
        return torch.ones(count).index_fill_(0, torch.randperm(count)[: 1 + count // 144], factor)

    return factors


def scattered(count):
    return 2.0 ** torch.randint(-10, 11, (count,))


FACTORS = {"up": few(1024), "down": few(1 / 1024), "scattered": scattered}


def rescale(folder, factors, head_dim):
    """Rewrites every kind of channel. Powers of two change no bit of the logits in floats."""
    torch.manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"].clone())

    def rows(module, by):
        for name in tensors.keys() & {f"{module}.weight", f"{module}.bias"}:
            tensors[name].view(len(by), -1).mul_(by[:, None])

    def pair(source, *readers):
        rows(source, by := factors(len(tensors[f"{source}.weight"])))
        for reader in readers:
            tensors[f"{reader}.weight"] /= by

    modules = [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]
    pair("model.norm", "lm_head")
    for up in (name for name in modules if name.endswith("up_proj")):
        pair(up, up.replace("up_proj", "down_proj"))
    for layer in (name.removesuffix("input_layernorm") for name in modules if "input_" in name):
        q, k, v, o = (f"{layer}self_attn.{part}_proj" for part in "qkvo")
        pair(f"{layer}input_layernorm", q, k, v)
        mlp = [name for name in modules if name.startswith(f"{layer}mlp") and "down" not in name]
        pair(f"{layer}post_attention_layernorm", *mlp)
        heads, kv_heads = (len(tensors[f"{name}.weight"]) // head_dim for name in (q, k))
        values = torch.stack([factors(head_dim) for _ in range(kv_heads)])
        rows(v, values.flatten())
        tensors[f"{o}.weight"] /= values.repeat_interleave(heads // kv_heads, 0).flatten()
        keys = factors(head_dim // 2).repeat(2)
        if f"{layer}self_attn.q_norm" in modules:
            q, k, heads, kv_heads = f"{layer}self_attn.q_norm", f"{layer}self_attn.k_norm", 1, 1
        rows(k, keys.repeat(kv_heads))
        rows(q, 1 / keys.repeat(heads))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("factors", FACTORS)
@pytest.mark.parametrize("family", TINY)
def test_rescaled_channels_cost_no_accuracy(tmp_path, family, factors):
    kind = getattr(transformers, f"{family}ForCausalLM")
    folder = save_tiny(tmp_path, kind, vocab_size=300, **TINY[family])
    expected = expected_logits(folder)
    plain = np.linalg.norm(all_logits(load(folder)) - expected)
    rescale(tmp_path, FACTORS[factors], 16)
    np.testing.assert_allclose(expected_logits(folder), expected, atol=1e-5)
    assert np.linalg.norm(all_logits(load(folder)) - expected) < 1.2 * plain


@pytest.mark.parametrize("factors", FACTORS)
def test_a_head_is_not_packed_for_a_layer_s_norm(tmp_path, factors):
    """OPT declares its last norm before its layers, whose norms have the same name."""
    options = {"ffn_dim": 160, "num_key_value_heads": 4, "tie_word_embeddings": False}
    folder = save_tiny(tmp_path, transformers.OPTForCausalLM, vocab_size=300, **options)
    expected = expected_logits(folder)
    plain = np.linalg.norm(all_logits(load(folder)) - expected)
    tensors, last = load_file(tmp_path / "model.safetensors"), "model.decoder.layers.1"
    for block, reader in [("model.decoder", "lm_head"), (last, f"{last}.fc1")]:
        tensors[f"{reader}.weight"] /= (by := FACTORS[factors](64))
        for part in ("weight", "bias"):
            tensors[f"{block}.final_layer_norm.{part}"] *= by
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert np.linalg.norm(all_logits(load(folder)) - expected) < 1.2 * plain


def test_a_tied_matrix_is_packed_alike_under_either_name(tmp_path):
    options = TINY["SmolLM3"] | {"vocab_size": 300, "tie_word_embeddings": True}
    folder = save_tiny(tmp_path, transformers.SmolLM3ForCausalLM, **options)
    tensors = load_file(tmp_path / "model.safetensors")
    table = tensors.pop("model.embed_tokens.weight")
    expected = cpu.pack_weight(table, None, False, torch.bfloat16, input_sizes=torch.ones(64))
    for stored in ("model.embed_tokens.weight", "lm_head.weight"):
        save_file(tensors | {stored: table}, tmp_path / "model.safetensors", {"format": "pt"})
        head = load(folder).step.model._native.lm_head.weight.packed
        assert torch.equal(head.input_scales, expected.input_scales)


@pytest.fixture(scope="module")
def smol():
    reference = Reference(SMOL_135M)
    return reference, reference.of_bfloat16().kl


@pytest.mark.parametrize(
    "factors", [*(pytest.param(f, marks=pytest.mark.slow) for f in ("up", "down")), "scattered"]
)
def test_the_accuracy_rule_holds_on_a_rescaled_model(tmp_path, smol, factors):
    reference, bfloat16 = smol
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(ModelFiles(SMOL_135M).require(name), tmp_path / name)
    rescale(tmp_path, FACTORS[factors], 64)
    assert reference.of_onward(str(tmp_path)).kl <= bfloat16 / 4


def errors_by_output(x, matrix):
    actual = cpu.linear(x, cpu.pack_weight(matrix, None, False, torch.bfloat16))
    expected = x @ matrix.T
    return (actual - expected).norm(dim=0) / expected.norm(dim=0).clamp(min=1e-30)


@settings(max_examples=40)
@given(
    rows=st.sampled_from([100, 1100]),
    width=st.sampled_from([40, 64, 700]),
    density=st.sampled_from([0.5, 1]),
    factors=st.sampled_from(sorted(FACTORS)),
)
def test_a_matmul_is_as_accurate_with_skewed_rows_and_columns(rows, width, density, factors):
    torch.manual_seed(0)
    matrix = torch.randn(rows, width) * (torch.rand(rows, width) < density)
    columns, by_row = FACTORS[factors](width), FACTORS[factors](rows)[:, None]
    assert (
        errors_by_output(torch.randn(64, width) * columns, matrix / columns * by_row).max() < 5e-3
    )


def test_a_column_that_few_rows_use_is_kept():
    torch.manual_seed(0)
    assert errors_by_output(torch.randn(64, 1100), torch.eye(1100)).max() < 5e-3


def test_a_damaged_row_spoils_no_other():
    torch.manual_seed(0)
    matrix = torch.randn(40, 64)
    matrix[0, 3], matrix[1, 5] = torch.nan, torch.inf
    errors = errors_by_output(torch.randn(64, 64), matrix)
    assert errors[:2].isnan().all()
    assert errors[2:].max() < 5e-3
