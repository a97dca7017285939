"""The pre-norm decoder. A family overrides the parts in which it differs."""

import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from onward_worker.kernels import ops
from onward_worker.kernels.ops import KVCacheSpec
from onward_worker.layers.attention import Attention, Mixer
from onward_worker.layers.context import Context
from onward_worker.layers.dense import Embedding, GatedMLP, LMHead, Norm, RMSNorm
from onward_worker.layers.experts import Experts
from onward_worker.layers.rope import RotaryEmbedding
from onward_worker.models.base import Model
from onward_worker.models.config import DecoderConfig, ModelConfig
from onward_worker.weights.params import WeightRegistry

_ROOTS = ("model.", "", "model.language_model.", "model.text_model.", "language_model.model.")
"""Where checkpoints put the decoder's tensors."""


class DecoderLayer(NamedTuple):
    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: Callable[[Tensor], Tensor]


class Decoder(Model):
    config_class: ClassVar[type[ModelConfig]] = DecoderConfig
    config: DecoderConfig
    norm_offset: ClassVar[float] = 0.0
    """Added to every norm's stored weights."""
    mlp_norm_name: ClassVar[str] = "post_attention_layernorm"

    def __init__(self, config: DecoderConfig, weights: WeightRegistry, max_model_len: int) -> None:
        super().__init__(config, weights, max_model_len)
        self.root = next((r for r in _ROOTS if f"{r}embed_tokens.weight" in weights), _ROOTS[0])
        # Layers with the same RoPE share a table.
        self.get_rope = functools.cache(
            functools.partial(RotaryEmbedding, positions=max_model_len, device=weights.device)
        )
        if config.experts:  # With a row to spare, for an MTP layer.
            physical = config.experts + self.ranks.layout.redundant_experts
            shape = (config.num_hidden_layers + 1, physical)
            self.expert_load = torch.zeros(shape, dtype=torch.int32, device=weights.device)
        sizes = (config.vocab_size, config.hidden_size, config.scales.embedding)
        self.embed = Embedding(weights, f"{self.root}embed_tokens", *sizes)
        self.layers = [self.load_layer(weights, i) for i in range(config.num_hidden_layers)]
        self.norm = self.load_norm(weights, f"{self.root}norm")

    @property
    def kv_cache_specs(self) -> list[KVCacheSpec]:
        return paged_specs(self.layers, super().kv_cache_specs[0])

    def load_layer(self, weights: WeightRegistry, index: int) -> DecoderLayer:
        name = f"{self.root}layers.{index}"
        layer = DecoderLayer(
            self.load_norm(weights, f"{name}.input_layernorm"),
            self.load_mixer(weights, name, index),
            self.load_norm(weights, f"{name}.{self.mlp_norm_name}"),
            self.load_mlp(weights, name, index),
        )
        if isinstance(layer.mlp, Experts):
            self.expert_layers[index] = layer.mlp
        elif isinstance(layer.mlp, GatedMLP):
            layer.mlp.gate_up.weight.input_sizes = layer.mlp_norm.output_sizes
        return layer

    def load_norm(self, weights: WeightRegistry, name: str) -> Norm:
        width, eps = self.config.hidden_size, self.config.rms_norm_eps
        return RMSNorm(weights, name, width, eps, self.norm_offset, self.config.scales.update)

    def load_mixer(self, weights: WeightRegistry, layer: str, index: int) -> Mixer:
        style = self.config.attention(index)
        rope = self.get_rope(style.rope, style.head_dim)
        return Attention(weights, f"{layer}.self_attn", style, rope, self.norm_offset)

    def load_mlp(
        self, weights: WeightRegistry, layer: str, index: int
    ) -> Callable[[Tensor], Tensor]:
        config = self.config
        style = (config.hidden_size, config.intermediate_size, config.hidden_act, config.mlp_bias)
        return GatedMLP(weights, f"{layer}.mlp", *style)

    def load_head(self, weights: WeightRegistry) -> None:
        config = self.config
        name = "language_model.lm_head" if self.root.startswith("language_model") else "lm_head"
        if config.tie_word_embeddings and f"{name}.weight" not in weights:
            name = f"{self.root}embed_tokens"
        self.head = LMHead(weights, name, config.vocab_size, self.norm, config.scales.logits)

    def embed_positions(self, context: Context) -> Tensor | None:
        """Rows to add to the embeddings, in a family that has no RoPE."""
        return None

    def forward(self, residual: Tensor, context: Context) -> Tensor:
        update = self.embed_positions(context)
        if self.ranks.data.size == 1:
            return decode(self.layers, self.norm, residual, context, self.shows_hidden, update)
        # The other data ranks expect as many rows in the last layer as in the first.
        hidden = decode(self.layers, self.norm, residual, context, all_rows=True, update=update)
        return ops.rebuild_padding(hidden, context.packing)


def paged_specs(layers: list[DecoderLayer], usual: KVCacheSpec) -> list[KVCacheSpec]:
    return [layer.mixer.kv_cache_spec or usual for layer in layers if not layer.mixer.is_recurrent]


def decode(
    layers: list[DecoderLayer],
    norm: Norm,
    residual: Tensor,
    context: Context,
    all_rows: bool,
    update: Tensor | None = None,
) -> Tensor:
    pages, states = iter(context.caches), iter(context.states)
    for layer in layers:
        cache = next(states if layer.mixer.is_recurrent else pages)
        mixed = layer.mixer(layer.mixer_norm(update, residual), cache, context)
        if layer is layers[-1] and not all_rows:
            # Every key and value is cached by now, so only rows that need logits go on.
            mixed = ops.rebuild_padding(mixed, context.packing)
            residual = ops.rebuild_padding(residual, context.packing)
        x = layer.mlp_norm(layer.mixer.out(mixed), residual)
        update = (
            layer.mlp(x, context.dp_metadata) if isinstance(layer.mlp, Experts) else layer.mlp(x)
        )
    hidden: Tensor = norm(update, residual)
    return hidden
