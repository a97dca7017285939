"""Tiny models with experts, and what every platform's expert kernels must do."""

import itertools

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from onward_worker.kernels import ops
from onward_worker.kernels.operands import Shard
from onward_worker.kernels.ops import Routing
from tests.checkpoints import save_tiny

FAMILIES = {
    "GraniteMoe": {"num_local_experts": 6, "intermediate_size": 40, "residual_multiplier": 0.4}
    | {"embedding_multiplier": 2.0},
    "Qwen3Moe": {"num_experts": 5, "moe_intermediate_size": 48, "head_dim": 24}
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "Glm4Moe": {"n_routed_experts": 12, "moe_intermediate_size": 32, "n_shared_experts": 2}
    | {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5, "num_hidden_layers": 3}
    | {"attention_bias": True, "use_qk_norm": True},
}
each_routing = pytest.mark.parametrize(
    ("count", "routing"),
    [
        (5, Routing(5)),
        (40, Routing(3, normalised=False)),
        (15, Routing(4, scale=2.5, sigmoid=True, groups=3, kept_groups=2)),
    ],
)


def save_moe(folder, family, **options):
    kind = getattr(transformers, f"{family}ForCausalLM")
    save_tiny(folder, kind, **{"num_experts_per_tok": 3} | FAMILIES[family] | options)
    tensors = load_file(path := f"{folder}/model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("e_score_correction_bias"):
            tensors[name] = torch.randn_like(tensor) / 5
    save_file(tensors, path, {"format": "pt"})
    return str(folder)


def assert_routes(kernels, count, routing, device="cpu"):
    torch.manual_seed(0)
    logits, correction = torch.randn(20, count).to(device), torch.randn(count).to(device) / 9
    logits[0], logits[1, 2], logits[2, 1], logits[3], logits[4] = (
        *(torch.nan, torch.nan, torch.inf, -torch.inf, 0.0),
    )
    experts, shares = kernels.route(logits, correction, routing)
    expected = ops.route.portable(logits, correction, routing)
    assert torch.equal(experts[5:], expected.experts[5:])
    torch.testing.assert_close(shares[5:], expected.shares[5:])
    assert shares[0].isnan().all()
    for row in [*experts.tolist(), *expected.experts.tolist()]:
        assert len(set(row) & set(range(count))) == routing.choices


class RandomExperts:
    """Random experts, some far more popular than others."""

    def __init__(self, tokens, width, inner, count=5, choices=2, device="cpu"):
        torch.manual_seed(tokens)
        self.x, self.shares = (torch.randn(tokens, n).to(device) for n in (width, choices))
        self.gate_up = torch.randn(count, 2 * inner, width).to(device) / width**0.5
        self.down = torch.randn(count, width, inner).to(device) / inner**0.5
        liking = torch.randn(tokens, count) + torch.randn(count)
        self.experts = liking.topk(choices).indices.int().to(device)

    def expected(self):
        def chosen(rows):
            return rows[torch.arange(len(rows))[:, None], self.experts]

        inner = ops.swiglu.portable(torch.einsum("tw,eow->teo", self.x, self.gate_up))
        rows = chosen(torch.einsum("tei,ewi->tew", inner, self.down))
        return (rows * self.shares[:, :, None]).sum(1) + self.x

    def run(self, kernels, weights, tokens=slice(None), dtype=torch.float32, held=None):
        """Also checks the load."""
        x, experts = self.x[tokens].to(dtype), self.experts[tokens]
        load = experts.new_ones(len(self.down))
        routes, rows = kernels.sort_routes(experts, load, held or Shard.of(len(load))), x
        assert torch.equal(load.long(), 1 + experts.flatten().bincount(minlength=len(load)))
        for weight in weights:
            rows = kernels.expert_linear(rows, weight, routes)
        return kernels.combine_experts(rows, routes.places, self.shares[tokens], x)

    def pack(self, pack_weight, *precision, experts=slice(None)):
        matrices = (self.gate_up, self.down)
        return [pack_weight(m[experts], None, m is self.gate_up, *precision) for m in matrices]

    def run_on_ranks(self, kernels, pack_weight, *precision):
        """The sum over three ranks. Each adds `x`, which the whole has only once."""
        count, total = len(self.down), -2 * self.x
        for bounds in itertools.pairwise([0, 1, count - 2, count]):
            weights = self.pack(pack_weight, *precision, experts=slice(*bounds))
            total += self.run(kernels, weights, held=Shard(count, *bounds))
        return total
