"""Experts and recurrent layers over several real processes, against transformers."""

import json
from dataclasses import replace
from pydoc_data.topics import topics
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from onward_protocol import ForwardInput
from onward_protocol.errors import OnwardError, WorkerError
from onward_protocol.experts import NO_LAYER, ExpertInput
from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.parallel import Rank
from onward_protocol.transport.client import receive_all
from onward_worker.weights.checkpoint import Checkpoint
from tests.scheduler.fake_worker import generate
from tests.worker.agreement import PROMPTS, expected_logits
from tests.worker.batches import load
from tests.worker.hybrid import save_tiny_hybrid
from tests.worker.moe import save_moe
from tests.worker.team import team

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXACT = {"dtype": "float32", "max_num_batched_tokens": 48, "max_num_seqs": 4}
DATA = Rank(data_size=2, expert_parallel=True)


def routed_tokens(folder):
    """By layer and expert."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    each = [model(torch.tensor([p]), output_router_logits=True).router_logits for p in PROMPTS]
    layers = [torch.cat(logits) for logits in zip(*each, strict=True)]
    return [x.topk(3).indices.flatten().bincount(minlength=x.shape[1]).tolist() for x in layers]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("GraniteMoe", Rank(tensor_size=2), {}),
        ("Glm4Moe", Rank(tensor_size=2), {}),
        ("Qwen3Moe", Rank(tensor_size=2, expert_parallel=True), {}),
        ("Glm4Moe", replace(DATA, tensor_size=2), {}),
        ("Glm4Moe", DATA, {"gloo": True}),
        ("Qwen3Moe", replace(DATA, data_size=3), {"device": "portable"}),
    ],
    ids=["stacked parts", "parts", "uneven", "2 by 2", "gloo", "portable"],
)
def test_ranks_agree_with_transformers_under_any_load(tmp_path, family, layout, options):
    folder, last = save_moe(tmp_path, family, vocab_size=300), layout.data_size - 1
    with team(folder, layout, **EXACT | options) as ranks:
        together = ranks.logits(PROMPTS, [0, last, last])
        # Now the other data ranks are idle.
        alone = np.concatenate([ranks.logits([prompt], [last]) for prompt in PROMPTS])
    np.testing.assert_allclose(together, expected_logits(folder), atol=1e-4)
    np.testing.assert_allclose(alone, together, rtol=0, atol=1e-4 if "device" in options else 0)


def test_recurrent_layers_are_divided_by_heads(tmp_path):
    heads = {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
    folder = save_tiny_hybrid(tmp_path, vocab_size=300, **heads)
    with team(folder, Rank(tensor_size=2), **EXACT) as ranks:
        logits = ranks.logits(PROMPTS, [0, 0, 0])
    np.testing.assert_allclose(logits, expected_logits(folder), atol=1e-4)


def test_experts_move_while_serving_and_nothing_else_changes(tmp_path):
    folder = save_moe(tmp_path, "GraniteMoe", vocab_size=300)
    layout = replace(DATA, balances_experts=True, redundant_experts=1)
    expected, routed = expected_logits(folder), np.array(routed_tokens(folder))
    tensors = load_file(path := f"{folder}/model.safetensors")
    poison = min(set(range(300)).difference(*PROMPTS))
    tensors["model.embed_tokens.weight"][poison] = torch.nan
    save_file(tensors, path, {"format": "pt"})
    with team(folder, layout, **EXACT) as ranks:
        busiest = []
        while not sum(load.moves for load in ranks.loads[:-2]):
            earlier = len(ranks.loads)
            np.testing.assert_allclose(ranks.logits(PROMPTS, [0, 1, 1]), expected, atol=1e-4)
            loads = ranks.loads[earlier:]
            np.testing.assert_array_equal(sum(load.tokens for load in loads)[:2], routed)
            by_rank = sum(load.rank_tokens for load in loads)[:2]
            np.testing.assert_array_equal(by_rank.sum(1), routed.sum(1))
            busiest.append(by_rank.max(1).sum())
            assert len(busiest) < 200
        assert busiest[-1] < busiest[0]

        harmed, unharmed = generate(0, [1, poison, 3], 5), generate(1, PROMPTS[0], 5)
        _, tokens = ranks.serve(replace(harmed, data_rank=1), unharmed)
        assert tokens[0] == expected[len(PROMPTS[0]) - 1].argmax()
        assert tokens.tolist() == ranks.serve(unharmed)[0].tolist()
        assert list(ranks.failures) == [0]

        empty = ForwardInput.from_prompts([], 32)
        for layer, placement, fault in [(0, [0] * 7, "every expert"), (2, [0] * 7, "no experts")]:
            group = ExpertInput(False, layer, placement=np.array(placement, np.int32))
            ranks.workers[0].send(replace(empty, experts=group))
            with pytest.raises(WorkerError, match=fault):
                receive_all(ranks.workers[:1])


def test_a_moved_expert_gives_the_same_bits(tmp_path):
    folder = save_moe(tmp_path, "Qwen3Moe", vocab_size=300)
    runner = load(folder, rank=Rank(expert_parallel=True, balances_experts=True))
    batch = ForwardInput.from_prompts(PROMPTS, 32, all_positions=True)
    placement = np.array([4, 1, 0, 2, 3], np.int32)
    before = runner.run(replace(batch, experts=ExpertInput(True, NO_LAYER, 1, placement)))
    logits = before.logits.copy()
    after = runner.run(replace(batch, experts=ExpertInput(True)))
    np.testing.assert_array_equal(after.logits, logits)
    np.testing.assert_array_equal(after.expert_load[1], before.expert_load[1, placement])


def test_experts_that_cannot_be_read_stay_where_they_are(tmp_path, monkeypatch, capsys):
    folder = save_moe(tmp_path, "Qwen3Moe", vocab_size=300)
    runner = load(folder, rank=Rank(expert_parallel=True, balances_experts=True))
    batch = ForwardInput.from_prompts(PROMPTS, 32)
    logits = runner.run(batch).logits.copy()
    monkeypatch.setattr(Checkpoint, "read", Mock(side_effect=OSError("the disk is gone")))
    preload = ExpertInput(False, 1, placement=np.array([4, 1, 0, 2, 3], np.int32))
    for _ in range(4):
        output = runner.run(replace(batch, experts=preload))
        runner._rebalancer._thread.submit(int).result()
        assert not output.preloaded
        np.testing.assert_array_equal(output.logits, logits)
    assert capsys.readouterr().err.count("the disk is gone") == 1


@pytest.mark.parametrize(
    ("architecture", "options", "flag"),
    [
        ("Llama", {"rank": Rank(expert_parallel=True)}, "--enable-expert-parallel"),
        ("GraniteMoe", {"rank": replace(DATA, data_size=5)}, "--enable-expert-parallel"),
        ("GraniteMoe", {"rank": replace(DATA, redundant_experts=5)}, "--num-redundant-experts"),
        ("GraniteMoe", {"rank": DATA, "draft_length": 2}, "--speculate"),
        ("GraniteMoe", {"rank": DATA, "draft_model": "any"}, "--draft-model"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(tmp_path, architecture, options, flag):
    config = {"architectures": [f"{architecture}ForCausalLM"], "vocab_size": 9, "hidden_size": 64}
    config |= {"intermediate_size": 8, "num_attention_heads": 4, "num_hidden_layers": 1}
    config |= {"num_local_experts": 4, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(OnwardError, match=flag):
        load(str(tmp_path), **options)


@pytest.mark.slow
def test_two_ranks_meet_the_accuracy_rule_against_one_on_real_weights():
    """bench/accuracy.py measures 1.1e-2 for transformers' bfloat16. The rule allows a quarter.

    Measured here: 3e-4 for tensor ranks, and 1.5e-7 for data ranks.
    """
    tokenizer = Tokenizer.from_file(str(ModelFiles(GRANITE).require("tokenizer.json")))
    prompts = [tokenizer.encode(topics[name][:2000]).ids[:96] for name in ("execmodel", "types")]

    def logprobs(layout, data_ranks):
        with team(GRANITE, layout, max_num_batched_tokens=48) as ranks:
            # Unequal prompts, so that a data rank is idle for some steps.
            logits = ranks.logits([prompts[0], prompts[1][:40]], data_ranks)
        return torch.from_numpy(logits).log_softmax(1)

    one = logprobs(Rank(), [0, 0])
    for two in (logprobs(Rank(0, 2, expert_parallel=True), [0, 0]), logprobs(DATA, [0, 1])):
        assert (one.exp() * (one - two)).sum(1).mean() < 1.1e-2 / 4
