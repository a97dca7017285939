"""Drafts from a GLM-4 MoE checkpoint's own MTP layer, trained here for a few seconds."""

import copy
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from transformers import Glm4MoeConfig, Glm4MoeForCausalLM

from onward_protocol.control import WorkerConfig
from onward_protocol.forward import validate
from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.parallel import Rank
from onward_worker.tasks.generate.speculation.drafters import MTPDrafter
from onward_worker.tasks.loading import load_runner
from tests.checkpoints import SMOL_135M, TINY_LLAMA
from tests.scheduler.fake_worker import generate
from tests.scheduler.rig import Rig
from tests.worker.team import team

WORDS, LENGTH = 97, 44
SHAPE = {"vocab_size": 300, "num_hidden_layers": 3, "initializer_range": 0.05, "head_dim": 16}
SHAPE |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def sentences(count, seed):
    """Each token is 7 more than the one two places back: no phrase repeats, and the newest token
    says nothing of the next, so only a drafter that knows the hidden state can guess it."""
    starts = np.random.default_rng(seed).integers(WORDS, size=(count, 1, 2))
    return 3 + (starts + 7 * np.arange(LENGTH // 2)[:, None]).reshape(count, -1) % WORDS


def predict(model, tokens):
    """Logits for the next token, and the MTP layer's for the one after."""
    hidden, layer = model.model(tokens).last_hidden_state, model.model.layers[-1]
    following = layer.enorm(model.model.embed_tokens(tokens[:, 1:]))
    x = layer.eh_proj(torch.cat([following, layer.hnorm(hidden[:, :-1])], dim=-1))
    angles = model.model.rotary_emb(x, torch.arange(x.shape[1])[None])
    ahead = layer.shared_head.norm(layer(x, position_embeddings=angles))
    return model.lm_head(hidden), model.lm_head(ahead)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    torch.manual_seed(0)
    model = Glm4MoeForCausalLM(Glm4MoeConfig(**TINY_LLAMA | SHAPE, use_cache=False))
    model.config.num_hidden_layers = 2
    layer, norm = model.model.layers[-1], model.model.norm
    layer.enorm, layer.hnorm = copy.deepcopy(norm), copy.deepcopy(norm)
    layer.eh_proj = nn.Linear(128, 64, bias=False)
    layer.shared_head = nn.ModuleDict({"norm": copy.deepcopy(norm)})
    optimiser = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(90):
        tokens = torch.from_numpy(sentences(8, step))
        near, far = (logits.transpose(1, 2) for logits in predict(model, tokens[:, :-1]))
        loss = nn.functional.cross_entropy(near, tokens[:, 1:])
        optimiser.zero_grad()
        (loss + nn.functional.cross_entropy(far, tokens[:, 2:])).backward()
        optimiser.step()
    folder = tmp_path_factory.mktemp("glm")
    model.save_pretrained(folder)
    shutil.copy(ModelFiles(SMOL_135M).require("tokenizer.json"), folder)
    return str(folder), model


def serve(folder, **options):
    runner = load_runner(WorkerConfig(folder, "", device="cpu", **options))

    def run(batch):
        validate(batch, runner.limits)
        return copy.deepcopy(runner.launch(batch).wait())

    rig = Rig(runner.limits)
    rig.worker.run = run
    return rig


def answers(rig):
    """Greedy and sampled, from prompts that are chunked, and then found in the prefix cache."""
    prompts = [text[:n] for text, n in zip(sentences(4, 1000), (4, 9, 17, 20), strict=True)] * 2
    requests = [
        generate(i, prompt, 22, seed=i, temperature=i % 2, num_logprobs=0)
        for i, prompt in enumerate(prompts)
    ]
    rig.run(*requests[:4])
    rig.run(*requests[4:])
    return [rig.inbox.outcome(request) for request in requests]


@pytest.mark.parametrize(("length", "least"), [(1, 0.7), (3, 0.3), (None, None)])
def test_drafts_are_accepted_and_change_nothing(trained, length, least):
    rig = serve(trained[0], draft_length=length, max_num_batched_tokens=16)
    assert answers(rig) == answers(serve(trained[0], draft_length=0))
    if stats := length and rig.scheduler.stats():
        assert stats.prefix_hit_tokens
        assert stats.accepted_tokens > least * stats.drafted_tokens > 20


@pytest.mark.slow
@pytest.mark.parametrize("spread", [False, True])
def test_tensor_ranks_draft_too(trained, spread):
    layout = Rank(0, 2, expert_parallel=spread, balances_experts=spread, redundant_experts=spread)
    texts = sentences(8, 1000)
    requests = [generate(index, text[:9], 22, num_logprobs=0) for index, text in enumerate(texts)]
    rig = serve(trained[0], draft_length=0, dtype="float32")
    rig.run(*requests)
    expected = [[token for token, _ in rig.inbox.outcome(request)[0]] for request in requests]
    with team(trained[0], layout, draft_length=2, dtype="float32") as ranks:
        for _ in range(5 if spread else 1):
            assert [tokens.tolist() for tokens in ranks.serve(*requests)] == expected
    stats = ranks.scheduler.stats()
    assert stats.accepted_tokens > 0.3 * stats.drafted_tokens > 20
    assert any(load.moves for load in ranks.loads) == spread


def test_the_drafts_are_those_of_the_layer_in_torch(trained, monkeypatch):
    run, drafts = MTPDrafter._run, []

    def watch(self, step, spans):
        launched = run(self, step, spans)
        output = launched.wait()
        drafts.append((spans[0].start, output.tokens.item(), output.logprobs.chosen.item()))
        return launched

    monkeypatch.setattr(MTPDrafter, "_run", watch)
    rig = serve(trained[0], draft_length=1, max_num_batched_tokens=16, dtype="float32")
    request = generate(0, np.random.default_rng(0).integers(3, WORDS, size=37), 12, num_logprobs=0)
    rig.run(request)
    tokens = [*request.prompt.tolist(), *(token for token, _ in rig.inbox.outcome(request)[0])]
    with torch.no_grad():
        expected = predict(trained[1], torch.tensor([tokens]))[1][0].log_softmax(1)
    assert len(drafts) > 3
    for position, token, logprob in drafts:
        assert token == expected[position].argmax()
        assert logprob == pytest.approx(expected[position].max().item(), abs=1e-4)
