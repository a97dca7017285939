"""The post-norm encoder, in which every token sees its whole text."""

from typing import ClassVar, Literal, NamedTuple

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from onward_worker.kernels import ops
from onward_worker.kernels.operands import Shard
from onward_worker.layers.attention import EncoderAttention
from onward_worker.layers.context import Context
from onward_worker.layers.dense import ActivationName, Embedding, LayerNorm, Linear
from onward_worker.models.base import Model
from onward_worker.models.config import ModelConfig
from onward_worker.weights.checkpoint import Extent, TensorSlice
from onward_worker.weights.params import MatrixParam, WeightRegistry


class EncoderConfig(ModelConfig):
    intermediate_size: PositiveInt
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12
    type_vocab_size: PositiveInt = 2
    max_position_embeddings: PositiveInt = 512
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @property
    def generates(self) -> bool:
        return False

    @property
    def kv_heads(self) -> int:
        return self.num_attention_heads

    @property
    def unused_positions(self) -> int:
        """The rows of the position table that come before a first token's."""
        return 0


class EncoderLayer(NamedTuple):
    attention: EncoderAttention
    attention_norm: LayerNorm
    mlp: nn.Sequential
    mlp_norm: LayerNorm


class Encoder(Model):
    config_class: ClassVar[type[ModelConfig]] = EncoderConfig
    config: EncoderConfig
    prefix: ClassVar[str]
    """Of its tensors, in a checkpoint that has a head too."""
    classifier: ClassVar[tuple[str, str]]
    """The two layers, with tanh between, that score the first token's row."""

    def __init__(self, config: EncoderConfig, weights: WeightRegistry, max_model_len: int) -> None:
        super().__init__(config, weights, max_model_len)
        root = "" if "embeddings.word_embeddings.weight" in weights else self.prefix
        name, width, unused = f"{root}embeddings", config.hidden_size, config.unused_positions
        self.embed = Embedding(weights, f"{name}.word_embeddings", config.vocab_size, width)
        rows = unused + config.max_position_embeddings
        used = Shard(rows, unused, rows)
        self._positions = self._load_table(weights, f"{name}.position_embeddings", used)
        rows = config.type_vocab_size
        # With only one type, both texts of a pair have it.
        types = tuple(Shard(rows, row, row + 1) for row in (0, min(rows - 1, 1)))
        self._types = self._load_table(weights, f"{name}.token_type_embeddings", types)
        # Only norms add to the residual stream. This one is there for that alone.
        self._add = self._load_norm(weights, name, replaces=False)
        self._norm = self._load_norm(weights, name)
        names = (f"{root}encoder.layer.{i}" for i in range(config.num_hidden_layers))
        self.layers = [self._load_layer(weights, layer) for layer in names]

    def stored_as(self, part: TensorSlice) -> TensorSlice:
        """Old checkpoints call a norm's weight `gamma`, and its bias `beta`."""
        old = part.name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        return part._replace(name=old) if old in self.weights else part

    def forward(self, residual: Tensor, context: Context) -> Tensor:
        self._add(ops.embed(self._types.value, context.token_types), residual)
        positions = ops.embed(self._positions.value, context.attention.positions)
        x: Tensor = self._norm(positions, residual)
        for layer, cache in zip(self.layers, context.caches, strict=True):
            mixed = layer.attention(x, cache, context.attention)
            if layer is self.layers[-1] and not self.shows_hidden:
                mixed = ops.rebuild_padding(mixed, context.packing)
                residual = ops.rebuild_padding(residual, context.packing)
            x = layer.attention_norm(layer.attention.out(mixed), residual)
            x = layer.mlp_norm(layer.mlp(x), residual)
        return residual

    def _load_table(self, weights: WeightRegistry, name: str, rows: Extent) -> MatrixParam:
        table = TensorSlice.of(f"{name}.weight", rows, self.config.hidden_size)
        return weights.add(MatrixParam((table,), "embedding"))

    def _load_layer(self, weights: WeightRegistry, name: str) -> EncoderLayer:
        config = self.config
        width, inner, heads = config.hidden_size, config.intermediate_size, config.kv_heads
        qkv = [f"{name}.attention.self.{part}" for part in ("query", "key", "value")]
        up, down = {f"{name}.intermediate.dense": inner}, {f"{name}.output.dense": width}
        return EncoderLayer(
            EncoderAttention(weights, qkv, f"{name}.attention.output.dense", width, heads),
            self._load_norm(weights, f"{name}.attention.output"),
            nn.Sequential(
                Linear(weights, width, up, "down", bias=True, activation=config.hidden_act),
                Linear(weights, inner, down, "down", bias=True),
            ),
            self._load_norm(weights, f"{name}.output"),
        )

    def _load_norm(self, weights: WeightRegistry, block: str, replaces: bool = True) -> LayerNorm:
        width, eps = self.config.hidden_size, self.config.layer_norm_eps
        return LayerNorm(weights, f"{block}.LayerNorm", width, eps, replaces)
