"""What the families with experts share."""

from typing import Self

from pydantic import AliasChoices, Field, PositiveInt, model_validator
from torch import Tensor

from onward_worker.kernels.ops import Routing
from onward_worker.layers.experts import ExpertStyle
from onward_worker.models.config import DecoderConfig
from onward_worker.models.decoder import Decoder


class MoEConfig(DecoderConfig):
    num_experts: PositiveInt = Field(
        validation_alias=AliasChoices("num_experts", "num_local_experts", "n_routed_experts")
    )
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt

    @property
    def experts(self) -> int:
        return self.num_experts

    @property
    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok)

    @property
    def expert_style(self) -> ExpertStyle:
        sizes = (self.num_experts, self.hidden_size, self.moe_intermediate_size)
        return ExpertStyle(*sizes, self.hidden_act, self.routing)

    @model_validator(mode="after")
    def _check_routing(self) -> Self:
        groups, kept = self.routing.groups, self.routing.kept_groups
        size, rest = divmod(self.num_experts, groups)
        if rest or kept > groups or (kept < groups and size < 2):
            raise ValueError("n_group and topk_group do not fit the number of experts")
        if self.num_experts_per_tok > kept * size:
            raise ValueError("num_experts_per_tok is more than there are experts to choose from")
        return self


class MoEDecoder(Decoder):
    expert_load: Tensor
