"""GraniteMoE: Granite with experts in every layer."""

from pydantic import Field, PositiveInt

from onward_worker.layers.experts import ExpertRouter, Experts
from onward_worker.models.families.granite import Granite, GraniteConfig
from onward_worker.models.moe import MoEConfig, MoEDecoder
from onward_worker.weights.params import WeightRegistry

_STACKS = ("input_linear.weight", "output_linear.weight")


class GraniteMoeConfig(GraniteConfig, MoEConfig):
    moe_intermediate_size: PositiveInt = Field(validation_alias="intermediate_size")


class GraniteMoe(MoEDecoder, Granite):
    architectures = ("GraniteMoe",)
    config_class = GraniteMoeConfig
    config: GraniteMoeConfig

    def load_mlp(self, weights: WeightRegistry, layer: str, index: int) -> Experts:
        name, style = f"{layer}.block_sparse_moe", self.config.expert_style
        router = ExpertRouter(weights, f"{name}.router.layer", style)
        if f"{name}.{_STACKS[0]}" not in weights:  # Tools that quantize save each expert apart.
            name += ".experts"
        return Experts(weights, name, style, router, self.expert_load[index], stacks=_STACKS)
