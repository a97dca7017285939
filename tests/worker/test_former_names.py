"""Plug-ins and model families that import from where things used to be."""

import importlib
import sys

import numpy as np
import pytest

from onward_worker.kernels import dispatch, ops, platforms
from onward_worker.models import families
from onward_worker.models.registry import known_families
from tests.checkpoints import rewrite_config
from tests.worker.agreement import all_logits
from tests.worker.batches import load
from tests.worker.moe import save_moe

KERNELS = """
from onward_worker.kernels import beam_ops
from onward_worker.kernels.collectives import Part
from onward_worker.kernels.expert_ops import Routes, Routing, SortedRoutes
from onward_worker.kernels.operands import Attended, CacheShape, HeadNorms
from onward_worker.kernels.recurrent_ops import DeltaRule

def shared_attention(query, cache, metadata, scale=None, bias=None):
    return Attended(scale, beam_ops.NO_SLOT)
"""
FAMILY = """
from onward_worker.layers.attention import Attention
from onward_worker.layers.checkpoint import Checkpoint
from onward_worker.layers.experts import Experts, Router
from onward_worker.layers.rotary import Rotation
from onward_worker.models.decoder import Layer
from onward_worker.models.families.qwen3_moe import Qwen3MoeConfig
from onward_worker.models.mixture import Mixture, MixtureConfig

class Former(Mixture):
    architectures = ("Former",)
    config_class = Qwen3MoeConfig

    def load_layer(self, checkpoint: Checkpoint, index: int) -> Layer:
        return Layer(*super().load_layer(checkpoint, index))

    def load_mixer(self, checkpoint, layer, index):
        style = self.config.attention(index)
        rotation: Rotation = self.rotation(style.rope, style.head_dim)
        return Attention(checkpoint, f"{layer}.self_attn", style, rotation)

    def load_mlp(self, checkpoint, layer, index):
        if f"{layer}.mlp.gate.weight" not in checkpoint:
            return super().load_mlp(checkpoint, layer, index)
        style = self.config.expert_style
        router = Router(checkpoint, f"{layer}.mlp.gate", style)
        return Experts(checkpoint, f"{layer}.mlp.experts", style, router, self.expert_load[index])
"""


def test_a_plug_in_keeps_its_kernels(tmp_path, monkeypatch):
    (tmp_path / "former_kernels.py").write_text(KERNELS)
    monkeypatch.syspath_prepend(tmp_path)
    dispatch.use_platform(platforms.Platform("own", "cpu", lambda: True, "former_kernels"))
    attended = ops.shared_attention(None, None, None, ops.AttentionSpec(scale=0.5))
    assert attended == ops.Attended(0.5, ops.NO_SLOT)


@pytest.fixture
def _former_family(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("families")
    (folder / "former.py").write_text(FAMILY)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(folder)])
    known_families.cache_clear()
    yield
    known_families.cache_clear()
    sys.modules.pop(f"{families.__name__}.former", None)


@pytest.mark.usefixtures("_former_family")
def test_a_family_gives_the_same_logits(tmp_path):
    folder = save_moe(tmp_path, "Qwen3Moe", vocab_size=300)
    expected = all_logits(load(folder, device="portable"))
    rewrite_config(folder, architectures=["FormerForCausalLM"])
    assert np.array_equal(all_logits(load(folder, device="portable")), expected)


def test_a_module_that_never_existed_is_still_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("onward_worker.kernels.other_ops")
