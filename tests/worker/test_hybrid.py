"""Qwen3.5 against transformers, and the delta rule however its tokens are divided."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3_5Config

from onward_protocol import OnwardError
from onward_worker.kernels import cpu, ops
from onward_worker.kernels.ops import MAX_TAPS, DeltaShape
from tests.worker.agreement import SETTINGS, assert_agrees, expected_logits
from tests.worker.batches import load
from tests.worker.hybrid import random_rule, run_in_steps, run_whole, save_tiny_hybrid


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Path(save_tiny_hybrid(tmp_path_factory.mktemp("hybrid"), vocab_size=300))


def config_of(model):
    return json.loads((model / "config.json").read_text())


def test_it_agrees_with_transformers(model):
    # In bfloat16, transformers itself is out by 0.12.
    assert_agrees(model, settings=[*SETTINGS[:2], ("cpu", "auto", 0.08)])


def test_the_text_of_a_checkpoint_with_images_runs(model, tmp_path):
    text = config_of(model) | {"architectures": None}
    names = ["Qwen3_5ForConditionalGeneration"]
    Qwen3_5Config(architectures=names, text_config=text).save_pretrained(tmp_path)
    tensors = {
        "model.language_model." + name.removeprefix("model.").removeprefix("language_model."): value
        for name, value in load_file(model / "model.safetensors").items()
    }
    tensors["lm_head.weight"] = tensors.pop("model.language_model.lm_head.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    assert_agrees(tmp_path, expected_logits(model), SETTINGS[:1])


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("linear_conv_kernel_dim", MAX_TAPS + 1),
        ("linear_num_key_heads", 3),
        ("layer_types", ["linear_attention"] * 3),
        ("layer_types", ["full_attention"]),
        ("layer_types", ["full_attention", "sliding_attention", "linear_attention"]),
        ("hidden_act", "gelu"),
        ("attention_bias", True),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model, tmp_path, field, value):
    (tmp_path / "config.json").write_text(json.dumps(config_of(model) | {field: value}))
    with pytest.raises(OnwardError, match=field):
        load(str(tmp_path))


@pytest.mark.parametrize(
    "shape", [DeltaShape(1, 3, 40, 72, MAX_TAPS), DeltaShape(2, 2, 8, 16, 1)], ids=str
)
def test_steps_drafts_and_lag_change_no_result(shape):
    torch.manual_seed(0)
    rule, portable = random_rule(shape), ops.delta_rule.portable
    texts = [torch.randn(n, shape.remembered + shape.values) for n in (190, 1, 75)]
    expected, whole = run_whole(portable, rule, texts), run_whole(cpu.delta_rule, rule, texts)
    torch.testing.assert_close(whole, expected, atol=2e-4, rtol=1e-4)
    for seed in range(4):
        assert torch.equal(run_in_steps(cpu.delta_rule, rule, texts, seed), whole)
        stepped = run_in_steps(portable, rule, texts, seed)
        torch.testing.assert_close(stepped, expected, atol=2e-4, rtol=1e-4)
