"""Weights that stay quantized, against their own values as floats."""

from dataclasses import replace

import pytest
import torch

from onward_worker.doctor.quantized_checks import FORMATS, RandomFormat
from onward_worker.kernels import ops
from onward_worker.kernels import triton as kernels
from onward_worker.kernels.operands import Activation
from onward_worker.kernels.quantized import GroupValues, QuantizedMatrix
from onward_worker.kernels.triton import deterministic, fp8, matmul
from tests.worker.moe import RandomExperts
from tests.worker.triton.device import DEVICE, assert_close, each_dtype, indices, randn
from tests.worker.triton.test_generation import rows_alike  # noqa: F401

pytestmark = pytest.mark.triton

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
RARER = {
    "Q2_K": RandomFormat(2, 16, signed=False, has_offsets=True, factor_group=256),
    "Q3_K": RandomFormat(3, 16, factor_group=256),
    "Q5_0": RandomFormat(5, 32),
    "IQ4_NL": RandomFormat(4, 32, signed=False, levels=IQ4_LEVELS),
    "NVFP4": FORMATS["MXFP4"]._replace(group=16, factor_group=1 << 20),
    "Q4_K and Q6_K": RandomFormat(7, 16, has_offsets=True, factor_group=256),
    "a shard's odd groups": RandomFormat(7, 24, signed=False, has_offsets=True, factor_group=40),
    "W8": RandomFormat(8, None),
}
FP8_TYPES = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]


def each_of(formats):
    return pytest.mark.parametrize("form", formats.values(), ids=formats)


def both(matrix, dtype, bias=None, gated=False, activation=Activation.NONE):
    """The packed weight, and its reference."""
    floats = ops.pack_weight.portable(
        matrix.dequantize(), bias, gated, torch.float32, activation=activation
    )
    return kernels.pack_quantized(matrix, bias, gated, dtype, activation), floats


@each_of(FORMATS | RARER)
def test_every_value_is_kept(form):
    """The last group and the last tiles are short."""
    matrix = form.draw(DEVICE, 70, 300)
    weight, floats = both(matrix, torch.float32)
    assert weight.is_as_stored
    token_ids = indices([69, 0, 33])
    expected = floats.matrix[token_ids] * 2
    torch.testing.assert_close(kernels.embed(weight, token_ids, 2), expected, atol=1e-7, rtol=1e-6)


@pytest.mark.slow
@each_of(FORMATS | RARER)
def test_a_decode(form):
    weight, floats = both(form.draw(DEVICE, 70, 300), torch.float16)
    x = randn(3, 300, dtype=torch.float16)
    assert_close(kernels.linear(x, weight), ops.linear(x.float(), floats))


@each_dtype
@pytest.mark.parametrize("rows", [0, 1, pytest.param(17, marks=pytest.mark.slow), 70])
def test_every_size_of_batch(rows, dtype, monkeypatch):
    monkeypatch.setattr(matmul, "_MAX_ROWS", 64)
    monkeypatch.setattr(matmul, "_MIN_SPLIT_STEPS", 1)
    matrix, x = FORMATS["GPTQ"].draw(DEVICE, 70, 264), randn(rows, 264, dtype=dtype)
    weight, floats = both(matrix, dtype, randn(70, dtype=dtype), gated=True)
    assert_close(kernels.linear(x, weight), ops.linear(x.float(), floats))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", Activation)
def test_activations(activation, gated):
    matrix, x = FORMATS["Q8_0"].draw(DEVICE, 6, 32), randn(2, 32)
    weight, floats = both(matrix, torch.float32, randn(6), gated, activation)
    assert_close(kernels.linear(x, weight), ops.linear(x, floats))


@pytest.mark.parametrize(
    ("name", "bits"),
    [("Q4_0", 4.5), ("Q4_K", 4.75), ("Q5_K", 5.75), ("Q6_K", 6.625), ("Q8_0", 8.5)],
)
def test_a_weight_takes_only_its_bits_and_scales(name, bits):
    weight, _ = both(FORMATS[name].draw(DEVICE, 8, 512), torch.float16)
    assert 8 * sum(t.nbytes for t in weight.tensors if t is not None) == bits * 8 * 512


def test_a_scale_for_every_few_weights_is_left_to_the_loader():
    matrix = FORMATS["Q4_0"].draw(DEVICE, 8, 128).narrow(1, 4, 64)
    assert kernels.pack_quantized(matrix, None, False, torch.float16) is None


@pytest.mark.parametrize("dtype", FP8_TYPES, ids=str)
def test_every_fp8_code(dtype):
    codes = torch.arange(256, device=DEVICE).to(torch.uint8).view(dtype)[None]
    matrix = QuantizedMatrix(codes, 8, GroupValues(torch.ones(1, 1, device=DEVICE), 256))
    assert kernels.pack_quantized(matrix, None, False, torch.float32) is None
    numbers = codes.float().nan_to_num(0, 0, 0)
    weight = kernels.pack_quantized(replace(matrix, codes=numbers.to(dtype)), None, False, dtype)
    assert torch.equal(kernels.embed(weight, indices([0])), numbers)


@pytest.mark.slow
@each_dtype
@pytest.mark.usefixtures("rows_alike")
@pytest.mark.parametrize("name", ["Q5_K", "FP8 rows"])
def test_a_deterministic_row_is_the_same_in_any_batch(name, dtype):
    weight, floats = both(FORMATS[name].draw(DEVICE, 32, 160), dtype, randn(32, dtype=dtype))
    x = randn(70, 160, dtype=dtype)
    together = deterministic.linear(x, weight)
    assert_close(together, ops.linear(x.float(), floats))
    assert torch.equal(deterministic.linear(x[66:67], weight), together[66:67])


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize("name", ["Q6_K", "GPTQ"])
def test_experts_and_their_replacement(name, dtype):
    moe, form = RandomExperts(9, 136, 24, count=3, device=DEVICE), FORMATS[name]
    weights = []
    for stack in (moe.gate_up, moe.down):
        gated, matrices = stack is moe.gate_up, form.draw(DEVICE, *stack.shape)
        weight = kernels.pack_quantized(matrices, None, gated, dtype)
        stack[:] = matrices.dequantize()
        incoming = form.draw(DEVICE, 1, *stack.shape[1:])
        kernels.replace_expert(weight, 1, kernels.pack_quantized(incoming, None, gated, dtype))
        stack[1] = incoming.dequantize()[0]
        weights.append(weight)
    assert_close(moe.run(kernels, weights, dtype=dtype) / 4, moe.expected() / 4)


def test_stacks_have_one_format_only_if_their_experts_can_change_places():
    def format_of(form, count):
        return both(form.draw(DEVICE, count, 8, 256), torch.float32)[0].format

    forms = [*FORMATS.values(), FORMATS["GPTQ"]._replace(has_order=False)]
    assert [format_of(form, 1) for form in forms] == [format_of(form, 2) for form in forms]
    assert len({format_of(form, 1) for form in forms}) == len(forms)


@pytest.mark.parametrize("name", ["Q4_K", "FP8 blocks"])
def test_tensor_ranks_that_divide_the_inputs_add_up_to_the_whole(name):
    """The second shard starts within a group."""
    matrix, x, total = FORMATS[name].draw(DEVICE, 8, 256), randn(2, 256, dtype=torch.float16), 0
    for start, size in [(0, 136), (136, 120)]:
        weight, _ = both(matrix.narrow(1, start, size), x.dtype)
        total += kernels.linear(x.narrow(1, start, size), weight)
    assert_close(total, x.float() @ matrix.dequantize().T)


def test_activations_are_rounded_as_torch_rounds_them():
    x = randn(5, 992) * torch.logspace(-6, 0, 992, device=DEVICE)
    x[:, 0], x[1], x[2, 7], x[3, 9] = 7, 0, torch.nan, torch.inf
    codes, scales = fp8.round_rows(x)
    assert scales[0].item() == pytest.approx(1 / 64)
    assert torch.equal(codes[[0, 1, 4]].float(), (x[[0, 1, 4]] * 64).to(fp8.E4M3).float())
    assert not scales[2:4].isfinite().any()


@each_dtype
@pytest.mark.parametrize("rows", [0, 1, 33])
def test_fp8_with_a_scale_for_each_row_goes_to_torch(rows, dtype):
    if not fp8.has_scaled_mm(torch.device(DEVICE), dtype):
        pytest.skip("this card does not multiply in FP8")
    weight, floats = both(FORMATS["FP8 rows"].draw(DEVICE, 48, 96), dtype, randn(48, dtype=dtype))
    assert weight.fits_scaled_mm
    codes, scales = fp8.round_rows(x := randn(rows, 96, dtype=dtype))
    actual, expected = kernels.linear(x, weight), ops.linear(codes.float() * scales, floats)
    torch.testing.assert_close(actual.float(), expected, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize(
    ("name", "shape"), [("FP8 blocks", (32, 256)), ("FP8 rows", (24, 64)), ("FP8 rows", (32, 40))]
)
def test_other_fp8_weights_keep_their_activations(name, shape):
    weight, floats = both(FORMATS[name].draw(DEVICE, *shape), torch.float32)
    x = randn(2, shape[1])
    assert_close(kernels.linear(x, weight), ops.linear(x, floats))
