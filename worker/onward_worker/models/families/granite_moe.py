"""GraniteMoE: Granite with experts in every layer."""

from pydantic import Field, PositiveInt

from onward_worker.layers.experts import Experts, Router
from onward_worker.models.families.granite import Granite, GraniteConfig
from onward_worker.models.mixture import Mixture, MixtureConfig
from onward_worker.weights.checkpoint import Checkpoint

_STACKS = ("input_linear.weight", "output_linear.weight")


class GraniteMoeConfig(GraniteConfig, MixtureConfig):
    moe_intermediate_size: PositiveInt = Field(validation_alias="intermediate_size")


class GraniteMoe(Mixture, Granite):
    architectures = ("GraniteMoe",)
    config_class = GraniteMoeConfig
    config: GraniteMoeConfig

    def load_mlp(self, checkpoint: Checkpoint, layer: str, index: int) -> Experts:
        name, style = f"{layer}.block_sparse_moe", self.config.expert_style
        router = Router(checkpoint, f"{name}.router.layer", style)
        return Experts(checkpoint, name, style, router, self.expert_load[index], stacks=_STACKS)
