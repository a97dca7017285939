"""Qwen3-MoE: Qwen3 with experts in some or all layers."""

from collections.abc import Callable

from pydantic import PositiveInt
from torch import Tensor

from onward_worker.kernels.ops import Routing
from onward_worker.layers.experts import ExpertRouter, Experts
from onward_worker.models.families.qwen3 import Qwen3Config
from onward_worker.models.moe import MoEConfig, MoEDecoder
from onward_worker.weights.params import WeightRegistry


class Qwen3MoeConfig(Qwen3Config, MoEConfig):
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    @property
    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok, self.norm_topk_prob)


class Qwen3Moe(MoEDecoder):
    architectures = ("Qwen3Moe",)
    config_class = Qwen3MoeConfig
    config: Qwen3MoeConfig

    def load_mlp(
        self, weights: WeightRegistry, layer: str, index: int
    ) -> Callable[[Tensor], Tensor]:
        config, style = self.config, self.config.expert_style
        if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
            return super().load_mlp(weights, layer, index)
        router = ExpertRouter(weights, f"{layer}.mlp.gate", style)
        return Experts(weights, f"{layer}.mlp.experts", style, router, self.expert_load[index])
