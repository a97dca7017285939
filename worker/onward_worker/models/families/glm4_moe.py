"""GLM-4 MoE: dense layers first, then routed and shared experts, and a prediction layer."""

from collections.abc import Callable
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from onward_worker.kernels.ops import Routing
from onward_worker.layers.attention import AttentionStyle
from onward_worker.layers.dense import GatedMLP
from onward_worker.layers.experts import Experts, Router
from onward_worker.models.mixture import Mixture, MixtureConfig
from onward_worker.models.predictor import Predictor
from onward_worker.weights.checkpoint import Checkpoint


class Glm4MoeConfig(MixtureConfig):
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


class Glm4Moe(Mixture):
    architectures = ("Glm4Moe",)
    config_class = Glm4MoeConfig
    config: Glm4MoeConfig

    def load_mlp(
        self, checkpoint: Checkpoint, layer: str, index: int
    ) -> Callable[[Tensor], Tensor]:
        name, style, shared = f"{layer}.mlp", self.config.expert_style, None
        if index < self.config.first_k_dense_replace:
            return super().load_mlp(checkpoint, layer, index)
        if inner := self.config.n_shared_experts * style.inner:
            sizes = (style.width, inner)
            shared = GatedMLP(checkpoint, f"{name}.shared_experts", *sizes, style.activation)
        router = Router(checkpoint, f"{name}.gate", style, corrected=True)
        load = self.expert_load[index]
        return Experts(checkpoint, f"{name}.experts", style, router, load, shared)

    def load_predictor(self, checkpoint: Checkpoint) -> Predictor | None:
        return Predictor.of(self, checkpoint)
