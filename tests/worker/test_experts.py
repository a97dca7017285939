"""The families with experts against transformers, and their CPU kernels against plain torch."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from onward_protocol import ForwardInput
from onward_protocol.errors import OnwardError
from onward_protocol.experts import ExpertInput
from onward_worker.kernels import cpu, dispatch, ops, platforms
from tests.worker.agreement import PROMPTS, all_logits, assert_agrees, expected_logits, mixed_logits
from tests.worker.batches import block_tables, load, make_batch
from tests.worker.moe import FAMILIES, RandomExperts, assert_routes, each_routing, save_moe

EXACT = [("portable", "float32", 1e-4), ("cpu", "float32", 1e-4)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_agrees_with_transformers(tmp_path, family):
    save_moe(tmp_path, family, vocab_size=300)
    assert_agrees(tmp_path, settings=EXACT)
    runner = load(str(tmp_path))
    alone = np.concatenate([all_logits(runner, [prompt]) for prompt in PROMPTS])
    np.testing.assert_array_equal(mixed_logits(runner), alone)
    # Rounding may tip a near tie between two experts, which changes a row altogether.
    assert np.quantile(abs(alone - expected_logits(tmp_path)).max(1), 0.75) < 0.04


def test_the_load_is_what_transformers_routes(tmp_path):
    folder = save_moe(tmp_path, "GraniteMoe", vocab_size=300)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = model(torch.tensor(PROMPTS[:1]), output_router_logits=True).router_logits
    expected = [layer.topk(3).indices.flatten().bincount(minlength=6).tolist() for layer in logits]
    runner = load(folder, dtype="float32")
    all_logits(runner, PROMPTS[:1])
    collect = dataclasses.replace(ForwardInput.from_prompts([], 32), experts=ExpertInput(True))
    assert runner.run(collect).expert_load[:2].tolist() == expected
    assert not runner.run(collect).expert_load.any()
    # The last layer has no rows when no logits are wanted.
    runner.run(make_batch(PROMPTS[:1], [0], block_tables([70]), logit_rows=[0]))
    assert runner.run(collect).expert_load[:2].tolist() == [expected[0], [0] * 6]


@pytest.mark.parametrize(
    "change",
    [{"n_group": 5}, {"n_group": 12}, {"topk_group": 4}, {"num_experts_per_tok": 9}],
    ids=str,
)
def test_routing_that_cannot_be_done_is_refused(tmp_path, change):
    config = {"architectures": ["Glm4MoeForCausalLM"], "num_experts_per_tok": 2, "vocab_size": 9}
    config |= {"hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps(config | FAMILIES["Glm4Moe"] | change))
    with pytest.raises(OnwardError, match=next(iter(change))):
        load(str(tmp_path))


@each_routing
def test_route(count, routing):
    assert_routes(cpu, count, routing)


@pytest.mark.parametrize(("bits", "tolerance"), [(None, 1e-4), (10, 0.1)])
@settings(max_examples=25)
@given(
    tokens=st.sampled_from([*range(12), 140, 300]),
    width=st.sampled_from([40, 64, 400]),
    inner=st.sampled_from([32, 50]),
)
def test_the_matmuls(bits, tolerance, tokens, width, inner):
    moe = RandomExperts(tokens, width, inner)
    moe.x[1:2] = torch.nan
    weights = moe.pack(cpu.pack_weight, torch.float32, bits)
    sums = moe.run(cpu, weights)
    torch.testing.assert_close(sums, moe.expected(), atol=tolerance, rtol=0, equal_nan=True)
    alone = moe.run(cpu, weights, slice(-1, None))
    torch.testing.assert_close(sums[-1:], alone, atol=0, rtol=0, equal_nan=True)
    spread = moe.run_on_ranks(cpu, cpu.pack_weight, torch.float32, bits)
    torch.testing.assert_close(spread, sums, equal_nan=True)


@pytest.mark.parametrize("tokens", [0, 1, 7, 100])
def test_the_portable_matmuls(tokens):
    dispatch.use_platform(platforms.detect("portable"))
    moe = RandomExperts(tokens, 24, 8, count=20)
    moe.x[1:2] = torch.nan
    sums = moe.run(ops, moe.pack(ops.pack_weight, torch.float32))
    torch.testing.assert_close(sums, moe.expected(), equal_nan=True)
    spread = moe.run_on_ranks(ops, ops.pack_weight, torch.float32)
    torch.testing.assert_close(spread, sums, equal_nan=True)
