"""Decoders that have no family, and so run through transformers' code."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers

from onward_protocol import ForwardInput, OnwardError
from onward_protocol.control import LoadFormat, Quantization, RunnerKind, WorkerConfig
from onward_protocol.embedding import EmbeddingInput, InputEmbeddings
from onward_worker.kernels.platforms import PLATFORMS
from onward_worker.loader.model_loader import ModelLoader
from tests.checkpoints import rewrite_config, save_tiny
from tests.worker.agreement import (
    EXACT_ON_CPU,
    PROMPTS,
    SETTINGS,
    all_logits,
    assert_agrees,
    expected_logits,
    mixed_logits,
)
from tests.worker.batches import block_tables, ints, load, make_batch

LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
LATENT |= {"v_head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 1, "n_group": 1}
LATENT |= {"topk_group": 1, "n_routed_experts": 9, "moe_intermediate_size": 24}
MODELS = {
    "GPTBigCodeForCausalLM": {},
    "Phi3ForCausalLM": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256},
    "OPTForCausalLM": {"word_embed_proj_dim": 64, "ffn_dim": 96},
    "GPTNeoXForCausalLM": {},
    "FalconForCausalLM": {},
    "Olmo2ForCausalLM": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "StableLmForCausalLM": {},
    "CohereForCausalLM": {"logit_scale": 0.5, "use_qk_norm": True},
    "Starcoder2ForCausalLM": {"sliding_window": 9},
    "GemmaForCausalLM": {"head_dim": 16},
    "Gemma2ForCausalLM": {"head_dim": 16, "sliding_window": 9, "attn_logit_softcapping": None}
    | {"final_logit_softcapping": 2.0},
    "MixtralForCausalLM": {"num_local_experts": 4},
    "PhimoeForCausalLM": {"num_local_experts": 4, "sliding_window": 9},  # Only in its mask.
    "SmolLM3ForCausalLM": {"no_rope_layer_interval": 2},
    "DeepseekV3ForCausalLM": LATENT,
}
REFUSED = {
    "Gemma2ForCausalLM": ({}, "attn_logit_softcapping"),
    "GptOssForCausalLM": ({"num_local_experts": 4}, "attention sinks"),
    "FalconForCausalLM": ({"alibi": True}, "alibi"),
    "MptForCausalLM": ({}, "attention interface"),
    "Lfm2ForCausalLM": ({"layer_types": ["conv", "full_attention"]}, "layer_types.0 = conv"),
    "Data2VecTextForCausalLM": ({"is_decoder": True}, "positions do not start at 0"),
    "BertLMHeadModel": ({}, "neither causal nor a sliding window"),
    "BartForCausalLM": ({"decoder_layers": 1, "decoder_ffn_dim": 8}, "ignores position_ids"),
}


def save(folder, architecture, options=None):
    options = MODELS[architecture] if options is None else options
    kind = getattr(transformers, architecture)
    return save_tiny(folder, kind, vocab_size=300, pad_token_id=0, **options)


@pytest.fixture(scope="module")
def bigcode(tmp_path_factory):
    return save(tmp_path_factory.mktemp("bigcode"), "GPTBigCodeForCausalLM")


@pytest.mark.parametrize("architecture", MODELS)
def test_a_model_agrees_with_transformers(tmp_path, architecture):
    settings = SETTINGS if architecture.startswith(("GPTBigCode", "Phi3")) else EXACT_ON_CPU
    assert_agrees(save(tmp_path, architecture), settings=settings)


@pytest.mark.parametrize("architecture", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, architecture):
    options, message = REFUSED[architecture]
    with pytest.raises(OnwardError, match=message):
        load(save(tmp_path, architecture, options))


def test_a_checkpoints_own_code_never_runs(tmp_path):
    save(tmp_path, "GPTNeoXForCausalLM")
    (tmp_path / "own.py").write_text("raise SystemExit")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    rewrite_config(tmp_path, auto_map=own)
    load(str(tmp_path))
    rewrite_config(tmp_path, architectures=["OwnForCausalLM"])
    with pytest.raises(OnwardError, match="OwnForCausalLM, is not supported"):
        load(str(tmp_path))


def test_deterministic_is_refused_on_an_accelerator(bigcode):
    config = WorkerConfig(bigcode, "", deterministic=True)
    with pytest.raises(OnwardError, match="--deterministic cannot be honoured"):
        ModelLoader(config, next(each for each in PLATFORMS if each.name == "cuda"))


def test_it_can_be_pooled(bigcode):
    runner = load(bigcode, dtype="float32", runner=RunnerKind.POOLING)
    native = transformers.AutoModel.from_pretrained(bigcode, dtype=torch.float32)
    last = torch.cat([native(torch.tensor([p])).last_hidden_state[:, -1] for p in PROMPTS])
    vectors = runner.run(ForwardInput.from_prompts(PROMPTS, 32)).logits
    np.testing.assert_allclose(vectors, torch.nn.functional.normalize(last).detach(), atol=1e-4)


def test_longrope_keeps_to_its_original_context_and_the_log_says_what_runs(tmp_path, capsys):
    assert load(save(tmp_path, "Phi3ForCausalLM")).limits.max_model_len == 256
    log = capsys.readouterr().err
    assert "longrope limits the context to 256" in log
    assert "Phi3ForCausalLM runs through transformers' code, which is slower" in log


def test_threads_and_other_requests_change_no_bit(tmp_path):
    """Long enough for torch to share the activation among its threads."""
    runner = load(save(tmp_path, "Olmo2ForCausalLM", {"intermediate_size": 1001}))
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        np.testing.assert_array_equal(all_logits(runner), mixed_logits(runner))
    finally:
        torch.set_num_threads(threads)


def test_weights_are_packed_as_asked_and_kept_only_so(bigcode):
    expected, errors = expected_logits(bigcode), []
    for quantization in (None, Quantization.INT8, Quantization.INT4):
        runner = load(bigcode, quantization=quantization)
        errors.append(np.abs(all_logits(runner) - expected).mean())
        large = [
            n for n, p in runner.step.model.named_parameters() if p.dim() > 1 and "wpe" not in n
        ]
        assert {type(runner.step.model.get_parameter(name)).__name__ for name in large} == {
            "Matrix"
        }
    assert 6 * errors[0] < 2 * errors[1] < errors[2] < 0.2


def test_ready_embeddings_are_inputs_embeds(tmp_path):
    folder, rows = save(tmp_path, "GemmaForCausalLM"), torch.randn(5, 64)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    batch = ForwardInput.from_prompts([[0] * 5], 32, all_positions=True)
    given = EmbeddingInput(inputs=InputEmbeddings(token_indices=ints(range(5)), rows=rows.numpy()))
    logits = load(folder, dtype="float32").run(dataclasses.replace(batch, embedding=given)).logits
    np.testing.assert_allclose(
        logits, model(inputs_embeds=rows[None]).logits[0].detach(), atol=1e-4
    )


def test_a_replayed_step_of_few_rows_gives_the_bits_of_a_long_one(bigcode):
    runner, [prompt, *_] = load(bigcode), PROMPTS
    whole, tables, done = all_logits(runner, [prompt]), block_tables([len(prompt)]), 0
    for count in (8, 1, 9, 3, 8, 5):
        rows = runner.run(make_batch([prompt[done : done + count]], [done], tables)).logits
        np.testing.assert_array_equal(rows, whole[done : done + count])
        done += count


@pytest.mark.parametrize("device", ["cpu", "portable"])
def test_random_weights_empty_batches_and_steps_without_logits(bigcode, device):
    runner = load(bigcode, device=device, load_format=LoadFormat.DUMMY)
    assert runner.run(ForwardInput.from_prompts([], 32)).logits.shape == (0, 300)
    batch = ForwardInput.from_prompts([PROMPTS[2], [], PROMPTS[1]], 32)
    assert runner.run(batch).logits.any(axis=1).tolist() == [True, False, True]
    assert runner.run(dataclasses.replace(batch, logit_rows=ints([0] * 3))).logits.shape == (0, 300)
