"""FP8 checkpoints against the same models, dequantized by transformers."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from onward_protocol import OnwardError
from tests.checkpoints import rewrite_config, save_tiny
from tests.worker.agreement import EXACT_ON_CPU, SETTINGS, assert_agrees, expected_logits
from tests.worker.batches import load
from tests.worker.packers import read_matrix


def compressed(strategy, **weights):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    fields = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return fields | {"config_groups": groups, "sparsity_config": {}, "transform_config": {}}


BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [48, 24]}
LAYOUTS = {
    "fp8, blocks": (BLOCKS, "_scale_inv", (48, 24)),
    "fp8, tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", (0, 0)),
    "compressed, tensor": (compressed("tensor"), "_scale", (0, 0)),
    "compressed, channel": (compressed("channel"), "_scale", (1, 0)),
    "compressed, groups": (compressed("group", group_size=32), "_scale", (1, 32)),
    "compressed, blocks": (compressed("block", block_structure=[32, 16]), "_scale", (32, 16)),
}


def quantize(folder, layout="fp8, blocks", family="Llama", **options):
    """Returns the logits of the model that transformers gets back. One module is left as it is."""
    config, ending, block = LAYOUTS[layout]
    kind = getattr(transformers, f"{family}ForCausalLM")
    save_tiny(folder, kind, vocab_size=300, dtype=torch.float32, **options)
    plain = shutil.copytree(folder, folder / "plain")
    stored, restored = (load_file(plain / "model.safetensors") for _ in range(2))
    for name, weight in list(stored.items()):
        if ".layers." in name and weight.ndim > 1 and "0.self_attn.k_proj" not in name:
            *stack, rows, columns = weight.shape
            height, width = block[0] or rows, block[1] or columns
            scales = (1 + torch.rand(*stack, -(-rows // height), -(-columns // width))) / 256
            stored[name] = (weight * 256).to(torch.float8_e4m3fn)
            stored[name + ending] = scales if any(block) else scales.view(())
            # transformers takes only whole blocks.
            whole = torch.nn.functional.pad(
                stored[name].float(), (0, -columns % width, 0, -rows % height)
            )
            back = Fp8Dequantize(None)._dequantize_one(whole, scales)
            restored[name] = back[..., :rows, :columns].contiguous()
    save_file(stored, folder / "model.safetensors")
    save_file(restored, plain / "restored.safetensors")
    (plain / "restored.safetensors").replace(plain / "model.safetensors")
    rewrite_config(folder, quantization_config=config)
    return expected_logits(plain)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_of_scales(tmp_path, layout):
    settings = SETTINGS if layout == "fp8, blocks" else EXACT_ON_CPU
    assert_agrees(tmp_path, quantize(tmp_path, layout), settings)
    assert read_matrix(tmp_path).codes.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("family", ["GraniteMoe", "Mixtral"])
def test_experts_and_the_fallback(tmp_path, family):
    expected = quantize(tmp_path, family=family, num_local_experts=4)
    assert_agrees(tmp_path, expected, EXACT_ON_CPU)


def test_a_config_that_does_not_fit_is_refused(tmp_path):
    quantize(tmp_path)
    for config, message in [
        (None, "float8_e4m3fn, which needs scales"),
        (BLOCKS | {"weight_block_size": [128, 128]}, "the scales of model.layers.0"),
        (BLOCKS | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "gptq", "bits": 4}, "does not explain model.layers.0"),
    ]:
        rewrite_config(tmp_path, quantization_config=config)
        with pytest.raises(OnwardError, match=message):
            load(str(tmp_path))
