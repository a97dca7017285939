"""GLM-4 MoE: dense layers first, then routed and shared experts, and an MTP layer."""

from collections.abc import Callable
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from onward_worker.kernels.ops import KVCacheSpec, Routing
from onward_worker.layers.attention import AttentionStyle
from onward_worker.layers.context import Context
from onward_worker.layers.dense import GatedMLP, Linear
from onward_worker.layers.experts import ExpertRouter, Experts
from onward_worker.models.base import Model
from onward_worker.models.decoder import Decoder, decode, paged_specs
from onward_worker.models.moe import MoEConfig, MoEDecoder
from onward_worker.weights.params import WeightRegistry


class Glm4MoeConfig(MoEConfig):
    rotates_in_part = True

    rms_norm_eps: PositiveFloat = 1e-5
    use_qk_norm: bool = False
    first_k_dense_replace: NonNegativeInt = 1
    n_shared_experts: NonNegativeInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1

    @property
    def routing(self) -> Routing:
        shares = (self.num_experts_per_tok, self.norm_topk_prob, self.routed_scaling_factor)
        return Routing(*shares, sigmoid=True, groups=self.n_group, kept_groups=self.topk_group)

    def attention(self, layer: int) -> AttentionStyle:
        eps = self.rms_norm_eps if self.use_qk_norm else None
        return super().attention(layer)._replace(out_bias=False, head_norm_eps=eps)

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return super().normalise({"partial_rotary_factor": 0.5} | fields)


class MultiTokenPredictor(Model):
    """MTP: from a hidden state and the token after it, the token after that.

    It is stored as one more layer of its decoder, whose embedding and head it shares.
    """

    lookahead = 1
    shows_hidden = True

    def __init__(self, decoder: Decoder, weights: WeightRegistry) -> None:
        index, width = decoder.config.num_hidden_layers, decoder.config.hidden_size
        super().__init__(decoder.config.model_copy(update={"num_hidden_layers": 1}), weights, 0)
        name = f"{decoder.root}layers.{index}"
        self._token_norm = decoder.load_norm(weights, f"{name}.enorm")
        self._hidden_norm = decoder.load_norm(weights, f"{name}.hnorm")
        self._join = Linear(weights, 2 * width, {f"{name}.eh_proj": width}, "attention")
        self._layer = decoder.load_layer(weights, index)
        self._norm = decoder.load_norm(weights, f"{name}.shared_head.norm")
        self.embed, self.head = decoder.embed, decoder.head

    @property
    def kv_cache_specs(self) -> list[KVCacheSpec]:
        return paged_specs([self._layer], super().kv_cache_specs[0])

    def embed_inputs(self, token_ids: Tensor, rows: Tensor) -> Tensor:
        parts = [self._token_norm(None, self.embed(token_ids)), self._hidden_norm(None, rows)]
        joined: Tensor = self._join(torch.cat(parts, dim=1))
        return joined

    def forward(self, residual: Tensor, context: Context) -> Tensor:
        return decode([self._layer], self._norm, residual, context, all_rows=True)


class Glm4Moe(MoEDecoder):
    architectures = ("Glm4Moe",)
    config_class = Glm4MoeConfig
    config: Glm4MoeConfig

    def load_mlp(
        self, weights: WeightRegistry, layer: str, index: int
    ) -> Callable[[Tensor], Tensor]:
        name, style, shared = f"{layer}.mlp", self.config.expert_style, None
        if index < self.config.first_k_dense_replace:
            return super().load_mlp(weights, layer, index)
        if inner := self.config.n_shared_experts * style.inner:
            sizes = (style.width, inner)
            shared = GatedMLP(weights, f"{name}.shared_experts", *sizes, style.activation)
        router = ExpertRouter(weights, f"{name}.gate", style, corrected=True)
        load = self.expert_load[index]
        return Experts(weights, f"{name}.experts", style, router, load, shared)

    def load_predictor(self, weights: WeightRegistry) -> MultiTokenPredictor | None:
        name = f"{self.root}layers.{self.config.num_hidden_layers}.eh_proj.weight"
        return MultiTokenPredictor(self, weights) if name in weights else None
