"""What a runner needs of a model."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from onward_worker.kernels.ops import KVCacheSpec
from onward_worker.layers.attention import divide_heads
from onward_worker.layers.context import Context
from onward_worker.layers.experts import Experts
from onward_worker.models.config import ModelConfig
from onward_worker.weights.checkpoint import TensorSlice
from onward_worker.weights.params import WeightRegistry


class Model(nn.Module):
    """A step is `embed`, then `forward`, then `head`, over dispatched operations only.

    The constructor and the `load_` methods only declare weights, which a `WeightLoader` then fills.
    """

    architectures: ClassVar[tuple[str, ...]] = ()
    """As in config.json, without an ending such as ForCausalLM."""
    config_class: ClassVar[type[ModelConfig]]
    replayable: ClassVar[bool] = True
    """False if a step runs other torch operations too, and so cannot be recorded or captured."""
    lookahead: ClassVar[int] = 0
    """How many tokens beyond the next one its logits are for."""

    embed: Callable[[Tensor], Tensor]
    """From token ids to the start of the float32 residual stream."""
    head: Callable[[Tensor], Tensor]
    shows_hidden = False
    """Whether `forward` returns every token's row, and not only those that need logits."""
    expert_load: Tensor | None = None
    """By layer and physical expert: tokens routed there since the runner last cleared it."""

    def __init__(self, config: ModelConfig, weights: WeightRegistry, max_model_len: int) -> None:
        super().__init__()
        self.config, self.ranks, self.dtype = config, weights.ranks, weights.dtype
        self.expert_layers: dict[int, Experts] = {}
        self.weights, weights.stored_as = weights, self.stored_as

    @classmethod
    def leaves_to_transformers(cls, fields: dict[str, Any]) -> bool:
        """Whether a model with this config.json runs through the fallback instead."""
        return False

    @property
    def kv_cache_specs(self) -> list[KVCacheSpec]:
        """For each layer that keeps pages. The cache is allocated and sized from these."""
        config = self.config
        _, own = divide_heads(config.num_attention_heads, config.kv_heads, self.ranks.tensor)
        return [KVCacheSpec(own.size, config.head_size, self.dtype)] * config.kv_layers

    @property
    def state_shape(self) -> tuple[int, int]:
        """As in the config, but only this rank's part."""
        return self.config.state_shape

    def stored_as(self, part: TensorSlice) -> TensorSlice:
        """Where the checkpoint has what a layer declares, if its names or layout are unusual."""
        return part

    def load_head(self, weights: WeightRegistry) -> None:
        """Sets `head`. A model whose hidden states are pooled needs none."""
        raise NotImplementedError

    def load_tower(self, weights: WeightRegistry, settings: dict[str, Any]) -> None:
        """What `embed_image` needs, with the image processor's settings. A drafter needs none."""
        raise NotImplementedError

    def load_predictor(self, weights: WeightRegistry) -> "Model | None":
        """The checkpoint's own MTP layer, if it has one: a model with `weights` of its own."""
        return None

    def encode(self, residual: Tensor, context: Context) -> None:
        """With a `decoder_start`, this takes the prompt, and `forward` only what follows it."""
        raise NotImplementedError

    def forward(self, residual: Tensor, context: Context) -> Tensor:
        """The hidden states, after the last norm."""
        raise NotImplementedError

    def embed_inputs(self, token_ids: Tensor, rows: Tensor) -> Tensor:
        """What `embed` would give, from a batch's input embeddings. It runs before the step."""
        return rows

    def embed_image(self, pixels: Tensor) -> Tensor:
        """A row for each of the tokens of a uint8 [height, width, 3] image, before the step."""
        raise NotImplementedError
