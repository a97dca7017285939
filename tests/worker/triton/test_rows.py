"""The kernels that move or change one row at a time."""

import pytest
import torch

from onward_worker.kernels import ops
from onward_worker.kernels import triton as kernels
from onward_worker.kernels.operands import Activation, Weight
from onward_worker.kernels.ops import HeadNorms
from onward_worker.kernels.triton import deterministic
from tests.worker.batches import packing_of
from tests.worker.triton.device import (
    DEVICE,
    assert_close,
    attention_operands,
    each_dtype,
    indices,
    randn,
)

pytestmark = pytest.mark.triton

each_shape = pytest.mark.parametrize(("rows", "width"), [(0, 64), (1, 1), (3, 96), (2, 2500)])
every_float = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


@every_float
@each_shape
def test_embed(rows, width, dtype):
    table, token_ids = Weight(randn(7, width, dtype=dtype), None, False), indices([6, 0, 6][:rows])
    for scale in (1, 2.5):
        expected = ops.embed.portable(table, token_ids, scale)
        assert torch.equal(kernels.embed(table, token_ids, scale), expected)


@each_shape
def test_gather_angles(rows, width):
    table, positions = randn(20, width), indices([9, 3, 12][:rows])
    offsets = indices([0, -9, 5, -3, 1, 0, 7, 0, -1][: 3 * rows])
    for axes in (None, indices(range(width)) % 3):
        expected = ops.gather_angles.portable(table, positions, offsets, axes)
        assert torch.equal(kernels.gather_angles(table, positions, offsets, axes), expected)


@each_dtype
@each_shape
@pytest.mark.parametrize("updated", [False, True])
def test_add_rms_norm(rows, width, updated, dtype):
    update = randn(rows, width, dtype=dtype) if updated else None
    residual, weight = randn(rows, width), randn(width)
    expected_residual = residual.clone()
    expected = ops.add_rms_norm.portable(update, expected_residual, weight, 0.1, torch.float32, 0.5)
    actual = kernels.add_rms_norm(update, residual, weight, 0.1, dtype, 0.5)
    assert actual.dtype == dtype
    assert_close(actual, expected)
    assert torch.equal(residual, expected_residual)


@each_dtype
@each_shape
@pytest.mark.parametrize("replaces", [False, True])
def test_add_layer_norm(rows, width, replaces, dtype):
    residual, settings = randn(rows, width) + 3, (randn(width), randn(width), 0.1)
    reference = residual.clone()
    for update in (None, randn(rows, width, dtype=dtype)):
        expected = ops.add_layer_norm.portable(
            update, reference, *settings, torch.float32, replaces
        )
        actual = kernels.add_layer_norm(update, residual, *settings, dtype, replaces)
        assert actual.dtype == dtype
        assert_close(actual, expected)
        assert_close(residual, reference)


@each_dtype
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", Activation)
def test_activations(activation, gated, dtype):
    x, identity = 3 * randn(3, 70, dtype=dtype), torch.eye(70, dtype=dtype, device=DEVICE)
    x[0, :2] = indices([-1000, 1000])
    weight = Weight(identity, None, gated, activation=activation)
    for linear in (kernels.linear, deterministic.linear):
        assert_close(linear(x, weight), ops.activate(x.float(), weight))


@each_dtype
@each_shape
def test_swiglu(rows, width, dtype):
    x = 10 * randn(2, rows, 2 * width, dtype=dtype)
    x[0, :, 0] = -1000
    expected = ops.swiglu.portable(x.float())
    assert_close(kernels.swiglu(x), expected)
    assert_close(kernels.swiglu(*x.chunk(2, dim=-1)), expected)


@each_dtype
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "bias", "gated"),
    [(0, 64, 64, False, False), (1, 100, 130, True, True), (290, 24, 70, False, False)],
)
def test_deterministic_linear(rows, inputs, outputs, bias, gated, dtype):
    x, matrix = randn(rows, inputs, dtype=dtype), randn(outputs, inputs, dtype=dtype) / 10
    bias = randn(outputs, dtype=dtype) if bias else None
    expected = ops.linear.portable(x.float(), ops.pack_weight(matrix, bias, gated, torch.float32))
    assert_close(deterministic.linear(x, Weight(matrix, bias, gated)), expected)


@pytest.mark.parametrize("count", [0, 1, 1500])
def test_store_tokens(count):
    actual = torch.ones(4, 500, dtype=torch.int32, device=DEVICE)
    expected = actual.clone()
    cells, tokens = indices(torch.randperm(2000)[:count].tolist()), indices(range(-1, count - 1))
    kernels.store_tokens(actual, cells, tokens)
    ops.store_tokens.portable(expected, cells, tokens)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("query_lens", [[], [0, 0], [3, 0, 1, 2], [700, 0, 700]])
def test_remove_padding(query_lens):
    input_ids = indices(range(5 * 700)).view(5, 700)
    packing = packing_of(query_lens, query_lens, [4, 0, 2, 1][: len(query_lens)], DEVICE)
    expected = ops.remove_padding.portable(input_ids, packing)
    assert torch.equal(kernels.remove_padding(input_ids, packing), expected)


@every_float
@pytest.mark.parametrize(
    ("query_lens", "logit_rows"),
    [
        ([3, 0, 1, 2], [1, 1, 1, 1]),
        ([3, 0, 3, 2], [1, 0, 3, 1]),
        ([0, 4], [1, 4]),
        ([0, 0], [1, 1]),
        ([2], [0]),
        ([], []),
    ],
)
def test_rebuild_padding(query_lens, logit_rows, dtype):
    hidden = randn(sum(query_lens), 1100, dtype=dtype)
    packing = packing_of(query_lens, logit_rows, device=DEVICE)
    expected = ops.rebuild_padding.portable(hidden, packing)
    torch.testing.assert_close(kernels.rebuild_padding(hidden, packing), expected, atol=0, rtol=0)


@pytest.mark.parametrize("size", [10, 140_000])
@pytest.mark.parametrize(("sources", "destinations"), [([], []), ([1, 1, 0], [4, 2, 0])])
def test_copy_blocks(sources, destinations, size):
    actual = randn(5, 2, size // 2, dtype=torch.bfloat16)
    expected = actual.clone()
    kernels.copy_blocks(actual, indices(sources), indices(destinations))
    ops.copy_blocks.portable(expected, indices(sources), indices(destinations))
    assert torch.equal(actual, expected)


@each_dtype
@pytest.mark.parametrize(
    ("shape", "rotated", "normed"),
    [
        ((4, 2, 16), 16, False),
        ((15, 5, 80), 80, False),
        ((1, 1, 2), 2, False),
        ((4, 1, 256), 256, True),
        ((3, 3, 24), 6, True),
        ((2, 2, 7), 0, False),
        ((2, 1, 20), 0, True),
    ],
)
@pytest.mark.parametrize(("query_lens", "cached"), [([], []), ([3, 0, 1, 2], [30, 5, 64, 0])])
def test_rotate_and_cache(query_lens, cached, shape, rotated, normed, dtype):
    heads, kv_heads, head_dim = shape
    _, cache, metadata = attention_operands(query_lens, cached, shape, dtype)
    expected_cache = cache.nan_to_num_().float().clone()
    qkv = randn(sum(query_lens), (heads + 2 * kv_heads) * head_dim, dtype=dtype)
    cos_sin = randn(len(qkv), rotated) if rotated else None
    rest = (metadata, head_dim, HeadNorms(*randn(2, head_dim), 0.1) if normed else None)
    expected = ops.rotate_and_cache.portable(qkv.float(), cos_sin, expected_cache, *rest)
    assert_close(kernels.rotate_and_cache(qkv, cos_sin, cache, *rest), expected)
    assert_close(cache, expected_cache)
