"""`--quantization` on these kernels."""

import sys
from types import ModuleType

import gguf
import numpy as np
import pytest
import torch
from transformers import GPTBigCodeForCausalLM

from onward_protocol import OnwardError
from onward_protocol.control import Quantization
from onward_worker.kernels import dispatch, ops, platforms
from onward_worker.kernels import triton as kernels
from onward_worker.kernels.triton import rounding
from onward_worker.kernels.triton.weights import RoundedWeight
from tests.checkpoints import save_tiny, save_tiny_llama
from tests.worker.agreement import all_logits
from tests.worker.batches import load
from tests.worker.moe import save_moe
from tests.worker.triton.device import DEVICE, ON_GPU, randn
from tests.worker.triton.test_generation import INTERPRETED

pytestmark = pytest.mark.triton

TINY = {"vocab_size": 300, "num_hidden_layers": 1, "intermediate_size": 64}
PROMPTS = [[5, 6, 7], [8]]


@pytest.fixture
def on_triton(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(platforms, "PLATFORMS", (INTERPRETED, *platforms.PLATFORMS))


@pytest.mark.parametrize(
    ("bits", "kind", "ratio"), [(8, "Q8_0", 0.9), (5, "Q5_0", 1.1), (5, "Q4_1", 0.6)]
)
def test_the_error_against_that_of_llama_cpp_s_formats(bits, kind, ratio):
    matrix, kind = randn(32, 512), gguf.GGMLQuantizationType[kind]
    theirs = gguf.dequantize(gguf.quantize(matrix.cpu().numpy(), kind), kind)
    ours = rounding.to_integers(matrix, bits).dequantize()
    assert (ours - matrix).norm() < ratio * (torch.from_numpy(theirs).to(DEVICE) - matrix).norm()


@pytest.mark.parametrize(
    ("inputs", "bits", "held"), [(512, 5, 5.25), (512, 6, 6.25), (576, 5, 6.25), (576, 8, 9)]
)
def test_the_bits_that_a_weight_takes(inputs, bits, held):
    weight = kernels.pack_weight(randn(4, inputs), None, False, torch.float16, bits)
    assert 8 * sum(t.nbytes for t in weight.tensors if t is not None) == held * 4 * inputs


@pytest.mark.parametrize("quantize", [rounding.to_fp8, lambda m: rounding.to_integers(m, 8)])
def test_zeros_stay_zeros_and_damage_stays_in_its_row(quantize, monkeypatch):
    monkeypatch.setattr(rounding, "_PIECE", 100)
    stack = randn(2, 4, 40)
    stack[0, 0], stack[0, 1, 5], stack[0, 2, 39] = 0, torch.nan, torch.inf
    rounded = quantize(stack).dequantize()
    assert rounded[0].isfinite().all(1).tolist() == [True, False, False, True]
    assert not rounded[0, 0].any()
    torch.testing.assert_close(rounded[1], stack[1], atol=0.02, rtol=0.07)


def save_fallback(folder):
    return save_tiny(folder, GPTBigCodeForCausalLM, n_inner=64, **TINY)


@pytest.mark.usefixtures("on_triton")
@pytest.mark.parametrize(
    ("save", "quantization", "tolerance"),
    [
        (lambda folder: save_tiny_llama(folder, **TINY), "fp8", 0.15),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (lambda folder: save_tiny_llama(folder, **TINY), "int4", 0.1),
                (lambda folder: save_moe(folder, "GraniteMoe", **TINY), "int8", 0.02),
                (lambda folder: save_moe(folder, "GraniteMoe", **TINY), "fp8", 0.15),
                (save_fallback, "int8", 0.02),
            ]
        ),
    ],
)
def test_a_model_stays_near_its_floats(tmp_path, save, quantization, tolerance):
    folder, options = save(tmp_path), {"max_num_seqs": 2, "max_model_len": 64}
    expected = all_logits(load(folder, device="portable", dtype="float32"), PROMPTS)
    options |= {"dtype": "float16", "quantization": Quantization(quantization)}
    runner = load(folder, device="auto", **options)
    values = [param.value for param in runner.step.model.weights.params]
    rounded = [value for value in values if isinstance(value, RoundedWeight)]
    assert len(rounded) >= 5
    assert any(weight.layout.floats for weight in rounded) == (quantization == "fp8")
    assert not any(weight.is_as_stored for weight in rounded)
    error = np.linalg.norm(all_logits(runner, PROMPTS) - expected)
    assert error < tolerance * np.linalg.norm(expected)


@pytest.mark.usefixtures("on_triton")
@pytest.mark.parametrize("quantization", Quantization)
def test_it_is_refused_under_a_plug_in_that_multiplies_floats(tmp_path, monkeypatch, quantization):
    plug_in = ModuleType("own_matmul")
    plug_in.linear = ops.linear.portable
    monkeypatch.setitem(sys.modules, plug_in.__name__, plug_in)
    entry = dispatch.metadata.EntryPoint("any", plug_in.__name__, "onward.kernels")
    found = {"onward.kernels": [entry]}
    monkeypatch.setattr(dispatch.metadata, "entry_points", lambda group, **_: found.get(group, []))
    with pytest.raises(OnwardError, match=f"--quantization {quantization}: leave it out"):
        load(save_tiny_llama(tmp_path, **TINY), device="auto", quantization=quantization)
