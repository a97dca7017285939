"""T5: an encoder takes the prompt, and a decoder writes items. It serves recommendations only.

In each decoder layer's cache, the prompt's pages hold the keys and values of cross-attention.
"""

import math
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from onward_protocol.errors import OnwardError
from onward_worker.kernels import ops
from onward_worker.kernels.ops import AttentionSpec
from onward_worker.layers.context import Context
from onward_worker.layers.dense import ActivationName, Embedding, Linear, LMHead, RMSNorm
from onward_worker.layers.head_balance import balance_heads
from onward_worker.models.base import Model
from onward_worker.models.config import ModelConfig
from onward_worker.weights.params import TensorParam, WeightRegistry

_ACTIVATIONS: dict[str, ActivationName] = {"relu": "relu", "gated-gelu": "gelu_new"}
_CROSS_SPEC = AttentionSpec(scale=1.0, causal=False)


class T5Config(ModelConfig):
    hidden_size: PositiveInt = Field(validation_alias="d_model")
    num_hidden_layers: PositiveInt = Field(validation_alias="num_decoder_layers")
    num_attention_heads: PositiveInt = Field(validation_alias="num_heads")
    head_dim: PositiveInt = Field(validation_alias="d_kv")
    max_position_embeddings: PositiveInt = 4096
    """Positions are relative, so the model sets no limit. But a prompt is prefilled in one step."""
    num_layers: PositiveInt
    d_ff: PositiveInt
    feed_forward_proj: Literal["relu", "gated-gelu"] = "relu"
    layer_norm_epsilon: PositiveFloat = 1e-6
    relative_attention_num_buckets: int = Field(32, ge=4)
    relative_attention_max_distance: PositiveInt = 128
    decoder_start_token_id: NonNegativeInt = 0
    scale_decoder_outputs: bool

    @property
    def decoder_start(self) -> int:
        return self.decoder_start_token_id

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        defaults = {
            "num_decoder_layers": fields.get("num_layers"),
            "decoder_start_token_id": fields.get("pad_token_id") or 0,
            "scale_decoder_outputs": fields.get("tie_word_embeddings") is not False,
        }
        given = {key: value for key, value in fields.items() if value is not None}
        return defaults | given | {"dtype": None}  # Even weights stored as float16 cannot run so.

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if self.decoder_start_token_id >= self.vocab_size:
            raise ValueError("decoder_start_token_id is outside the vocabulary")
        return self

    def buckets(self, context: int, both_ways: bool) -> Tensor:
        """Of each distance from a query to a key. Far ones share buckets, on a log scale."""
        distances = torch.arange(-context, context + 1)
        count = self.relative_attention_num_buckets // (1 + both_ways)
        exact, size = count // 2, distances.abs()
        reach = math.log(self.relative_attention_max_distance / exact)
        far = exact + (torch.log(size.clamp(min=exact) / exact) / reach * (count - exact)).long()
        ahead = (distances > 0) * (count if both_ways else 0)
        return ahead + torch.where(size < exact, size, far.clamp(max=count - 1))


class _T5Attention(NamedTuple):
    norm: RMSNorm
    inputs: Linear
    out: Linear


class _T5Layer(NamedTuple):
    own: _T5Attention
    mlp_norm: RMSNorm
    mlp: nn.Sequential


class T5(Model):
    architectures = ("T5",)
    config_class = T5Config
    config: T5Config

    def __init__(self, config: T5Config, weights: WeightRegistry, max_model_len: int) -> None:
        super().__init__(config, weights, max_model_len)
        if weights.dtype == torch.float16:
            raise OnwardError("T5's activations overflow float16: leave out --dtype")
        self.embed = Embedding(weights, "shared", config.vocab_size, config.hidden_size)
        encoder = [f"encoder.block.{index}.layer" for index in range(config.num_layers)]
        decoder = [f"decoder.block.{index}.layer" for index in range(config.num_hidden_layers)]
        self._encoder = [self._load_layer(weights, name, f"{name}.1") for name in encoder]
        self._decoder = [self._load_layer(weights, name, f"{name}.2") for name in decoder]
        crossing = [f"{name}.1.EncDecAttention" for name in decoder]
        self._cross = [self._load_attention(weights, name, "q") for name in crossing]
        self._cross_kv = [self._load_inputs(weights, name, "kv") for name in crossing]
        for cross, kv in zip(self._cross, self._cross_kv, strict=True):
            balance_heads(weights, cross.inputs, kv, cross.out, config.head_dim, 0)
        self._encoder_norm = self._load_norm(weights, "encoder.final_layer_norm")
        self._decoder_norm = self._load_norm(weights, "decoder.final_layer_norm")
        self._encoder_bias = self._load_bias(weights, encoder[0], max_model_len, True)
        self._decoder_bias = self._load_bias(weights, decoder[0], max_model_len, False)

    def load_head(self, weights: WeightRegistry) -> None:
        config, name = self.config, "lm_head" if "lm_head.weight" in weights else "shared"
        scale = config.hidden_size**-0.5 if config.scale_decoder_outputs else 1.0
        self.head = LMHead(weights, name, config.vocab_size, self._decoder_norm, scale)

    def encode(self, residual: Tensor, context: Context) -> None:
        """Until their turn comes, the first decoder layer's pages serve each encoder layer."""
        pages, head_dim, update = (context.caches[0], context.attention), self.config.head_dim, None
        spec = AttentionSpec(scale=1.0, causal=False, bias=self._encoder_bias.value)
        for own, mlp_norm, mlp in self._encoder:
            qkv = own.inputs(own.norm(update, residual))
            query = ops.rotate_and_cache(qkv, None, *pages, head_dim)
            mixed = ops.shared_attention(query, *pages, spec).output
            update = mlp(mlp_norm(own.out(mixed), residual))
        hidden = self._encoder_norm(update, residual)
        for keys_and_values, cache in zip(self._cross_kv, context.caches, strict=True):
            ops.rotate_and_cache(keys_and_values(hidden), None, cache, context.attention, head_dim)

    def forward(self, residual: Tensor, context: Context) -> Tensor:
        """The decoder, for the newest token of each beam."""
        lineage, metadata, update = context.lineage, context.attention, None
        assert lineage is not None
        heads, head_dim = self.config.num_attention_heads, self.config.head_dim
        spec = AttentionSpec(scale=1.0, bias=self._decoder_bias.value)
        layers = zip(self._decoder, self._cross, context.caches, strict=True)
        for (own, mlp_norm, mlp), cross, cache in layers:
            qkv = own.inputs(own.norm(update, residual))
            query = ops.rotate_and_cache(qkv, None, cache, metadata, head_dim)
            mixed = ops.beam_attention(query, cache, lineage, None, spec)
            query = cross.inputs(cross.norm(own.out(mixed), residual)).view(-1, heads, head_dim)
            mixed = ops.shared_attention(query, cache, metadata, _CROSS_SPEC).output
            update = mlp(mlp_norm(cross.out(mixed), residual))
        hidden: Tensor = self._decoder_norm(update, residual)
        return hidden

    def _load_layer(self, weights: WeightRegistry, name: str, last: str) -> _T5Layer:
        config, dense = self.config, f"{last}.DenseReluDense"
        width, inner, form = config.hidden_size, config.d_ff, config.feed_forward_proj
        gated = form.startswith("gated")
        up = {f"{dense}.{part}": inner for part in (("wi_0", "wi_1") if gated else ("wi",))}
        mlp = nn.Sequential(
            Linear(weights, width, up, "gated" if gated else "down", False, _ACTIVATIONS[form]),
            Linear(weights, inner, {f"{dense}.wo": width}, "down"),
        )
        own = self._load_attention(weights, f"{name}.0.SelfAttention", "qkv")
        balance_heads(weights, own.inputs, own.inputs, own.out, config.head_dim, 0)
        return _T5Layer(own, self._load_norm(weights, f"{last}.layer_norm"), mlp)

    def _load_attention(self, weights: WeightRegistry, name: str, inputs: str) -> _T5Attention:
        width, inner = self.config.hidden_size, self.config.kv_heads * self.config.head_dim
        return _T5Attention(
            self._load_norm(weights, f"{name.rpartition('.')[0]}.layer_norm"),
            self._load_inputs(weights, name, inputs),
            Linear(weights, inner, {f"{name}.o": width}, "attention"),
        )

    def _load_inputs(self, weights: WeightRegistry, name: str, parts: str) -> Linear:
        sizes = {f"{name}.{part}": self.config.kv_heads * self.config.head_dim for part in parts}
        return Linear(weights, self.config.hidden_size, sizes, "attention")

    def _load_norm(self, weights: WeightRegistry, name: str) -> RMSNorm:
        return RMSNorm(weights, name, self.config.hidden_size, self.config.layer_norm_epsilon)

    def _load_bias(
        self, weights: WeightRegistry, first_layer: str, context: int, both_ways: bool
    ) -> TensorParam:
        config, name = self.config, f"{first_layer}.0.SelfAttention.relative_attention_bias.weight"

        def by_distance(table: Tensor) -> Tensor:
            return table[config.buckets(context, both_ways).to(table.device)].T.contiguous()

        shape = (config.relative_attention_num_buckets, config.kv_heads)
        return weights.tensor(name, *shape, transform=by_distance)
