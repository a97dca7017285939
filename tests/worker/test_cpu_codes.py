"""The internal format of quantized weights, and the CPU kernels that run it as it is."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from onward_worker.kernels import cpu, ops
from onward_worker.kernels.operands import Activation, Shard
from onward_worker.kernels.quantized import GroupValues, QuantizedMatrix, concatenate
from tests.worker.quantized_matrices import FORMATS, random_matrix

formats = st.sampled_from(list(FORMATS))
QUICK = ("Q4_K", "NVFP4")
"""Each format compiles kernels of its own."""
EVERY_FORMAT = [pytest.param(f, marks=[] if f in QUICK else pytest.mark.slow) for f in FORMATS]


def pack(matrix, bias=None, gated=False, activation=Activation.NONE):
    return cpu.pack_quantized(matrix, bias, gated, torch.bfloat16, activation)


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def test_a_weight_is_its_level_times_its_scales_plus_its_offsets():
    def grouped(*values, size):
        return GroupValues(torch.tensor([values]), size)

    matrix = QuantizedMatrix(
        torch.tensor([[0, 1, 2, 1, 0]], dtype=torch.int8),
        4,
        scales=grouped(1, 2, 3, size=2),
        offsets=grouped(5, 0, -5, size=2),
        signed=False,
        levels=(-7, 1, 9, *[0] * 13),
        scale_factors=grouped(10.0, 100.0, size=4),
        offset_factors=grouped(0.5, size=5),
        order=torch.tensor([4, 0, 1, 2, 3], dtype=torch.int32),
    )
    assert matrix.dequantize().tolist() == [[12.5, 180, 20, -2102.5, -67.5]]


@settings(max_examples=150)
@given(
    names=st.lists(formats, min_size=1, max_size=3),
    columns=st.sampled_from([512, 300, 16]),
    cut=st.tuples(st.sampled_from([0, 8, 48, 128, 256]), st.integers(1, 300)),
)
def test_slicing_and_joining_keep_every_value(names, columns, cut):
    torch.manual_seed(0)
    parts = [random_matrix(name, 3, columns) for name in names]
    whole, expected = concatenate(parts), torch.cat([part.dequantize() for part in parts])
    if "act-order" in names:
        assert (whole is None) == (len(names) > 1)
        return
    start = cut[0] % columns
    size = min(cut[1], columns - start)
    own = whole.narrow(0, 1, len(expected) - 1).narrow(1, start, size)
    assert torch.equal(own.dequantize(), expected[1:, start : start + size])
    assert int(own.codes.max()) < 2 ** (own.bits - own.signed)
    assert int(own.codes.min()) >= -own.signed * 2 ** (own.bits - 1)


@pytest.mark.parametrize("name", EVERY_FORMAT)
@settings(max_examples=30)
@given(
    rows=st.sampled_from([*range(8), 13, 31, 140]),
    inputs=st.sampled_from([256, 500, 1024]),
    outputs=st.sampled_from([32, 31, 100]),
    gated=st.booleans(),
    activation=st.sampled_from(Activation),
)
def test_linear_keeps_the_values_whatever_the_batch(name, rows, inputs, outputs, gated, activation):
    torch.manual_seed(0)
    x, matrix = torch.randn(rows, inputs), random_matrix(name, outputs * (1 + gated), inputs)
    bias = torch.randn(matrix.shape[0])
    weight = pack(matrix, bias, gated, activation)
    out = cpu.linear(x, weight)
    exact = ops.pack_weight.portable(
        matrix.dequantize(), bias, gated, torch.float32, None, activation
    )
    assert error(out, ops.linear.portable(x, exact)) < 2e-4
    assert torch.equal(out[-1:], cpu.linear(x[-1:], weight))


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_embeddings_are_the_stored_values(name):
    torch.manual_seed(0)
    matrix, tokens = random_matrix(name, 70, 500), torch.tensor([69, 0, 33], dtype=torch.int32)
    assert torch.equal(cpu.embed(pack(matrix), tokens, 2.0), 2 * matrix.dequantize()[tokens])


@pytest.mark.slow
@pytest.mark.parametrize("names", [("Q4_K", "Q6_K"), ("NVFP4", "Q4_0"), ("Q4_K", "W8A8")])
@pytest.mark.parametrize("start", [0, 48])
def test_joined_formats_and_a_ranks_columns(names, start):
    torch.manual_seed(0)
    matrix = concatenate([random_matrix(name, 40, 512) for name in names]).narrow(1, start, 400)
    x = torch.randn(7, 400)
    assert error(cpu.linear(x, pack(matrix)), x @ matrix.dequantize().T) < 2e-4


def test_groups_that_are_too_fine_are_left_to_the_loader():
    assert pack(random_matrix("Q4_0", 32, 128).narrow(1, 8, 100)) is None


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 24])
def test_the_largest_possible_sum_does_not_overflow(rows):
    codes = torch.full((2, 4096), -128, dtype=torch.int8)
    matrix = QuantizedMatrix(codes, 8, GroupValues(torch.ones(2, 1, dtype=torch.bfloat16), 4096))
    assert (
        error(cpu.linear(torch.ones(rows, 4096), pack(matrix)), torch.full((rows, 2), -(2.0**19)))
        < 1e-5
    )


def test_outliers_zeros_and_nan_stay_in_their_rows():
    torch.manual_seed(0)
    x, matrix = torch.randn(16, 256), random_matrix("Q4_K", 40, 256)
    x[0, 7], x[1], x[2, 9], x[3, 0] = 1e6, 0, torch.nan, torch.inf
    x[4] *= 1e-20
    out = cpu.linear(x, pack(matrix))
    assert out[2:4].isnan().all()
    assert not out[1].any()
    for row in (0, *range(4, 16)):
        assert error(out[row].double(), (x[row] @ matrix.dequantize().T).double()) < 2e-4


@pytest.mark.parametrize("name", ["Q4_K", pytest.param("act-order", marks=pytest.mark.slow)])
@pytest.mark.parametrize("tokens", [1, 50])
def test_experts_and_their_replacement(name, tokens):
    torch.manual_seed(0)
    matrices, incoming = random_matrix(name, 4, 80, 256), random_matrix(name, 1, 80, 256)
    stack, floats = pack(matrices, gated=True), matrices.dequantize()
    cpu.replace_expert(stack, 2, pack(incoming, gated=True))
    floats[2] = incoming.dequantize()[0]
    x, chosen = torch.randn(tokens, 256), torch.rand(tokens, 4).argsort()[:, :3].int().contiguous()
    routes = cpu.sort_routes(chosen, torch.zeros(4, dtype=torch.int32), Shard.of(4))
    rows = cpu.expert_linear(x, stack, routes).flatten(0, 1)[routes.places]
    assert error(rows, ops.swiglu.portable((floats[chosen] @ x[:, None, :, None])[..., 0])) < 2e-4
