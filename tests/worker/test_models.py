"""Whole models against transformers."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

from bench.accuracy import Reference
from onward_protocol import BlockCopy, ForwardInput, OnwardError
from onward_protocol.control import Quantization
from onward_protocol.forward import PENDING
from onward_worker.kernels.cpu import kernel_cache
from tests.checkpoints import SMOL_360M, rewrite_config, save_tiny_llama
from tests.worker.agreement import PROMPTS, all_logits, assert_agrees
from tests.worker.batches import block_tables, ints, load, make_batch, sampled

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "sharded": {"max_shard_size": "50KB"},
    "tied, float16": {"tie_word_embeddings": True, "dtype": torch.float16},
    "biases, float32": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32},
    "odd sizes": {"hidden_size": 72, "intermediate_size": 101, "head_dim": 24},
    "llama3 RoPE": {"rope_parameters": LLAMA3_ROPE},
    "linear RoPE": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"), vocab_size=300)


@pytest.mark.parametrize("variant", [*VARIANTS, "older config"])
def test_logits_match_transformers(tmp_path, variant):
    save_tiny_llama(tmp_path, vocab_size=300, **VARIANTS.get(variant, {}))
    if variant == "older config":
        scaling = {"type": "linear", "factor": 3.0}
        rewrite_config(tmp_path, rope_parameters=None, rope_theta=500.0, rope_scaling=scaling)
    assert_agrees(tmp_path)


@pytest.mark.slow
def test_the_accuracy_rule():
    """At most a quarter of the KL divergence of transformers' own bfloat16 run."""
    reference = Reference(SMOL_360M)
    assert reference.positions >= 1000
    assert reference.of_onward().kl <= reference.of_bfloat16().kl / 4


def test_the_recording_gives_what_eager_launches_give(tiny):
    assert np.array_equal(all_logits(load(tiny)), all_logits(load(tiny, enforce_eager=True)))


@pytest.mark.parametrize("device", ["cpu", "portable"])
class TestSteps:
    def test_a_pending_token_survives_other_batches(self, tiny, device):
        runner, tables = load(tiny, device=device), block_tables([80, 80])
        [token] = runner.run(
            sampled(make_batch([PROMPTS[0]], [0], tables[:1]), [0])
        ).tokens.tolist()
        runner.run(make_batch([PROMPTS[2]], [0], tables[1:]))
        steps = [
            sampled(make_batch([[t]], [70], tables[:1]), [0], num_logprobs=0)
            for t in (PENDING, token)
        ]
        pending, known = (runner.run(step).logprobs.chosen.item() for step in steps)
        assert pending == known

    def test_a_copied_block_continues_like_its_source(self, tiny, device):
        runner = load(tiny, device=device)
        runner.run(make_batch([PROMPTS[0][:20]], [0], [[1]]))
        both = make_batch([[7], [7]], [20, 20], [[1], [2]])
        logits = runner.run(
            dataclasses.replace(both, block_copy=BlockCopy(ints([1]), ints([2])))
        ).logits
        np.testing.assert_array_equal(logits[0], logits[1])

    def test_empty_batches_and_stopped_sequences(self, tiny, device):
        runner = load(tiny, device=device)
        assert runner.run(ForwardInput.from_prompts([], 32)).logits.shape == (0, 300)
        assert not runner.run(ForwardInput.from_prompts([[]], 32)).logits.any()
        logits = runner.run(ForwardInput.from_prompts([[1], [], [2, 3]], 32)).logits
        assert logits.any(axis=1).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MT5ForConditionalGeneration"]}, "MT5ForConditionalGeneration, is not"),
        ({"architectures": ["OPTForCausalLM"]}, "model_type of OPTForCausalLM is not llama"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 0.7}}, "mscale"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type = longrope"),
        ({"rope_scaling": "linear"}, "rope"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 64}, "has shape"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, changes, message):
    save_tiny_llama(tmp_path, vocab_size=300)
    rewrite_config(tmp_path, **changes)
    with pytest.raises(OnwardError, match=message):
        load(str(tmp_path))


def test_a_truncated_checkpoint_is_refused(tmp_path):
    save_tiny_llama(tmp_path, vocab_size=300)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(OnwardError, match="cannot read"):
        load(str(tmp_path))


def test_a_device_that_cannot_quantize_says_so(tiny):
    with pytest.raises(OnwardError, match="cannot run --quantization"):
        load(tiny, device="portable", quantization=Quantization.INT8)


def test_fp8_is_refused_on_a_cpu_before_the_weights_are_looked_for(tmp_path):
    save_tiny_llama(tmp_path, vocab_size=300)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(OnwardError, match="cannot run --quantization fp8: use int8 or int4"):
        load(str(tmp_path), quantization=Quantization.FP8)


@pytest.mark.parametrize("eager", [False, True])
def test_no_step_loads_a_kernel(tiny, eager, monkeypatch):
    monkeypatch.setattr(kernel_cache, "load", functools.cache(kernel_cache.load))
    runner = load(tiny, enforce_eager=eager)
    loaded = kernel_cache.load.cache_info().misses
    runner.run(
        sampled(make_batch(PROMPTS, [0] * 3, block_tables([70] * 3)), temperature=1, num_logprobs=2)
    )
    assert kernel_cache.load.cache_info().misses == loaded
