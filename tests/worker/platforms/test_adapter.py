"""A plug-in's kernel may take a spec whole, or any of its fields by name."""

import pytest
import torch

from onward_worker.kernels import dispatch, ops, platforms
from onward_worker.kernels.operands import Activation, Weight
from onward_worker.kernels.ops import AttentionSpec, KVCacheSpec
from onward_worker.layers.kv_cache import KVCache
from tests.worker.batches import metadata_of


def attention(query, cache, metadata, window=None, scale=None):
    return window, scale


def shared_attention(query, cache, metadata, scale=None, bias=None):
    return scale, bias


def beam_attention(query, lineage, spec):
    return spec


def allocate_cache(shape, blocks, device):
    return torch.zeros(blocks, shape.layers, shape.kv_heads, shape.head_dim, dtype=shape.dtype)


@pytest.fixture
def operands():
    """With this file as a platform's kernels."""
    dispatch.use_platform(platforms.Platform("own", "cpu", lambda: True, __name__))
    return torch.randn(3, 2, 8), torch.randn(2, 2, 32, 1, 8), metadata_of([3], [0], [[1]])


def test_a_kernel_gets_the_fields_that_it_names(operands):
    assert ops.attention(*operands, AttentionSpec()) == (None, None)
    assert ops.attention(*operands, spec=AttentionSpec(window=5, scale=0.5)) == (5, 0.5)


@pytest.mark.parametrize("field", [{"causal": False}, {"bias": torch.arange(14.0).view(2, 7)}])
def test_setting_a_field_that_the_kernel_lacks_runs_the_portable_version(operands, field):
    call = (*operands, AttentionSpec(**field))
    assert torch.equal(ops.attention(*call), ops.attention.portable(*call))


def test_a_kernel_may_lack_the_fields_that_its_operation_ignores(operands):
    spec = AttentionSpec(window=4096, scale=0.5, causal=False)
    assert ops.shared_attention(*operands, spec) == (0.5, None)


def test_a_kernel_that_takes_the_whole_spec_lacks_nothing(operands):
    spec = AttentionSpec(scale=0.5)
    assert ops.beam_attention(*operands[:2], None, None, spec) is spec


@pytest.mark.usefixtures("operands")
def test_a_plug_in_allocates_each_group_of_like_layers():
    specs = [KVCacheSpec(heads, 8, torch.float16) for heads in (1, 3, 1)]
    cache = KVCache(specs, 5, torch.device("cpu"))
    assert [group.shape for group in cache.groups] == [(5, 2, 1, 8), (5, 1, 3, 8)]


def linear(x, matrix, bias, gated):
    return torch.tensor(7.0)


@pytest.mark.usefixtures("operands")
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", Activation)
def test_a_kernel_that_lacks_the_activation_serves_plain_layers_and_swiglu(gated, activation):
    call = (torch.ones(1, 2), Weight(torch.ones(2, 2), None, gated, activation=activation))
    serves = activation == Activation.NONE or (gated and activation == Activation.SILU)
    assert ops.linear(*call).equal(torch.tensor(7.0) if serves else ops.linear.portable(*call))
