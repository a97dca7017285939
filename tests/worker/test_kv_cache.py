"""The KV cache follows each layer's spec."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from onward_protocol.forward import BlockCopy
from onward_worker.kernels.operands import BLOCK_SIZE
from onward_worker.kernels.ops import KVCacheSpec
from onward_worker.layers.kv_cache import KVCache
from onward_worker.models.config import DecoderConfig
from tests.checkpoints import save_tiny_llama
from tests.worker.agreement import PROMPTS, SETTINGS, assert_agrees, expected_logits
from tests.worker.batches import ints, load, make_batch

HEADS, HEAD_DIM, KV_HEADS = 4, 16, [2, 4, 2]


@pytest.fixture
def uneven(tmp_path, monkeypatch):
    """A Llama whose middle layer has each KV head twice, and the logits that it still gives."""
    sizes = {"num_attention_heads": HEADS, "num_key_value_heads": 2, "head_dim": HEAD_DIM}
    save_tiny_llama(tmp_path, vocab_size=300, num_hidden_layers=3, **sizes)
    expected, tensors = expected_logits(tmp_path), load_file(tmp_path / "model.safetensors")
    for name in (f"model.layers.1.self_attn.{part}_proj.weight" for part in "kv"):
        tensors[name] = tensors[name].unflatten(0, (2, -1)).repeat_interleave(2, 0).flatten(0, 1)
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    usual = DecoderConfig.attention
    monkeypatch.setattr(
        DecoderConfig, "attention", lambda self, i: usual(self, i)._replace(kv_heads=KV_HEADS[i])
    )
    return str(tmp_path), expected


def test_layers_of_different_shapes_agree_with_transformers(uneven):
    assert_agrees(*uneven, SETTINGS)


def test_memory_is_divided_by_what_each_layer_needs(uneven):
    block_bytes = 2 * BLOCK_SIZE * sum(KV_HEADS) * HEAD_DIM * 4
    options = {"device": "portable", "dtype": "float32", "max_model_len": 128}
    runner = load(uneven[0], **options, kv_cache_memory_bytes=10 * block_bytes)
    assert runner.limits.num_blocks == 10
    assert [layer.shape[-2] for layer in runner.step.cache.layers] == KV_HEADS
    assert runner.step.cache.nbytes == 10 * block_bytes


@pytest.mark.parametrize("device", ["cpu", "portable"])
def test_a_block_is_copied_in_layers_of_every_shape(uneven, device):
    runner, prompt = load(uneven[0], device=device, dtype="float32"), PROMPTS[0]
    runner.run(make_batch([prompt[:9]], [0], [[1]]))
    batch = make_batch([prompt[9:10]], [9], [[2]])
    logits = runner.run(replace(batch, block_copy=BlockCopy(ints([1]), ints([2])))).logits
    np.testing.assert_allclose(logits[0], uneven[1][9], atol=1e-4)


def test_like_layers_of_a_scratch_cache_share_their_pages():
    specs = [KVCacheSpec(heads, HEAD_DIM, torch.float32) for heads in KV_HEADS]
    first, second, third = KVCache(specs, 2, torch.device("cpu"), scratch=True).layers
    assert first.data_ptr() == third.data_ptr() != second.data_ptr()
