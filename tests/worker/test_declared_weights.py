"""Models declare their weights, and one loader fills them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from onward_protocol import ForwardInput, OnwardError
from onward_protocol.experts import NO_LAYER, ExpertInput
from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.parallel import Rank
from onward_worker.distributed.groups import RankGroup, Ranks
from onward_worker.kernels import dispatch, platforms
from onward_worker.kernels.operands import Shard
from onward_worker.models.registry import identify
from onward_worker.weights.checkpoint import Checkpoint, TensorSlice
from onward_worker.weights.formats import CPU_DEFAULT, DRAFT
from onward_worker.weights.loader import WeightLoader
from onward_worker.weights.params import MatrixParam, WeightRegistry
from onward_worker.weights.readers import open_checkpoint
from tests.checkpoints import rewrite_config, save_tiny, save_tiny_llama
from tests.worker.agreement import PROMPTS, all_logits
from tests.worker.batches import load
from tests.worker.hybrid import save_tiny_hybrid
from tests.worker.moe import save_moe

CPU = torch.device("cpu")


def saver(architecture, **options):
    kind = getattr(transformers, architecture)
    return lambda folder: save_tiny(folder, kind, vocab_size=300, **options)


SAVERS = {
    "Qwen3": saver("Qwen3ForCausalLM", head_dim=24),
    "Granite": saver("GraniteForCausalLM", logits_scaling=3.0, tie_word_embeddings=True),
    "GPT-2": saver("GPT2LMHeadModel"),
    "hybrid": lambda folder: save_tiny_hybrid(folder, vocab_size=300),
    "MoE": lambda folder: save_moe(folder, "Glm4Moe", vocab_size=300),
    "fallback": saver("GPTNeoXForCausalLM"),
}


def checkpoint_in(folder):
    return open_checkpoint(ModelFiles(str(folder)), CPU)


def declare(folder, stored=None, ranks=None):
    family, config = identify(ModelFiles(str(folder)))
    weights = WeightRegistry(CPU, torch.bfloat16, ranks, stored)
    model = family(config, weights, 128)
    model.load_head(weights)
    return model


def slices_of(model):
    params = model.weights.params
    return [part for param in params for part in (*param.parts, *getattr(param, "bias", ()))]


@pytest.fixture(scope="module", params=SAVERS)
def folder(request, tmp_path_factory):
    return SAVERS[request.param](tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return save_tiny_llama(folder, vocab_size=300, tie_word_embeddings=True)


@pytest.fixture
def _no_reads(monkeypatch):
    monkeypatch.setattr(Checkpoint, "read", lambda *_: pytest.fail("a weight was read"))


@pytest.mark.usefixtures("_no_reads")
def test_a_model_declares_every_stored_element_once_and_reads_none(folder):
    checkpoint = checkpoint_in(folder)
    parts = set(slices_of(declare(folder, checkpoint.shapes)))
    assert {part.name: part.shape for part in parts} == checkpoint.shapes
    assert sum(part.elements for part in parts) == checkpoint.elements


def test_a_model_is_built_without_a_checkpoint(tied):
    assert slices_of(declare(tied)) == slices_of(declare(tied, checkpoint_in(tied).shapes))


def test_a_fused_layer_names_its_projections_and_this_ranks_shards(tied):
    second = RankGroup()
    second.rank, second.size = 1, 2
    model = declare(tied, ranks=Ranks(tensor=second))
    config, mlp = model.config, model.layers[1].mlp
    width, own = config.hidden_size, second.part(config.intermediate_size)
    name = "model.layers.1.mlp.{}_proj.weight".format
    assert mlp.gate_up.weight.parts == tuple(
        TensorSlice.of(name(part), own, width) for part in ("gate", "up")
    )
    assert mlp.down.weight.parts == (TensorSlice.of(name("down"), width, own),)


def test_a_slice_takes_its_shards_in_order():
    whole = torch.arange(24).view(4, 6)
    part = TensorSlice.of("a", (Shard(4, 3, 4), Shard(4, 0, 2)), Shard(6, 1, 3), transposed=True)
    assert torch.equal(part.take(whole), whole[[3, 0, 1], 1:3].T)
    assert (part.shape, part.elements) == ((4, 6), 6)


@pytest.mark.usefixtures("_no_reads")
def test_a_missing_tensor_is_refused_before_any_is_read(tmp_path):
    rewrite_config(save_tiny_llama(tmp_path, vocab_size=300), num_hidden_layers=3)
    with pytest.raises(OnwardError, match=r"no tensor model\.layers\.2"):
        load(str(tmp_path))


def test_loading_again_gives_the_same_answers(folder):
    """Steps that scale or balance weights must start from the stored ones each time."""
    runner = load(str(folder), enforce_eager=True)
    expected = all_logits(runner)
    before = [param.value for param in runner.step.model.weights.params]
    WeightLoader(checkpoint_in(folder)).load(runner.step.model.weights, CPU_DEFAULT)
    after = [param.value for param in runner.step.model.weights.params]
    assert not any(old is new for old, new in zip(before, after, strict=True))
    np.testing.assert_array_equal(all_logits(runner), expected)


def test_loading_again_leaves_moved_experts_where_they_are(tmp_path):
    folder = save_moe(tmp_path, "GraniteMoe", vocab_size=300)
    rank = Rank(expert_parallel=True, balances_experts=True)
    runner = load(folder, rank=rank, enforce_eager=True)
    expected = all_logits(runner)
    move = ExpertInput(True, NO_LAYER, 1, np.array([4, 5, 0, 2, 3, 1], np.int32))
    runner.run(replace(ForwardInput.from_prompts(PROMPTS, 32), experts=move))
    WeightLoader(checkpoint_in(folder)).load(runner.step.model.weights, CPU_DEFAULT)
    np.testing.assert_array_equal(all_logits(runner), expected)


def test_equal_declarations_of_one_format_share_a_packed_weight(tied):
    dispatch.use_platform(platforms.detect("cpu"))
    loader, counts = WeightLoader(checkpoint_in(tied)), []
    target, draft = declare(tied), declare(tied)
    loader.load(target.weights, CPU_DEFAULT, counts.append)
    loader.load(draft.weights, DRAFT._replace(embedding=CPU_DEFAULT.embedding))
    assert sum(counts) == target.weights.elements == loader.checkpoint.elements
    table = target.embed.table.value
    assert target.head.weight.value is table
    shared = [p for p in draft.weights.params if isinstance(p, MatrixParam) and p.value is table]
    assert shared == [draft.embed.table]
