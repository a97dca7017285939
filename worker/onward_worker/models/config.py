"""The fields of config.json that families share."""

from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from onward_worker.layers.attention import AttentionStyle
from onward_worker.layers.dense import ActivationName
from onward_worker.layers.rope import RopeConfig
from onward_worker.weights.readers.methods import QuantizationConfig

_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_OUTER_FIELDS = ("architecture", "tie_word_embeddings", "quantization_config")
_ORIGINAL = "original_max_position_embeddings"

LayerType = Literal["full_attention", "sliding_attention"]


class ModelConfig(BaseModel, defer_build=True):
    """A value that onward cannot honour fails validation, which names the field."""

    takes_images: ClassVar[bool] = False

    architecture: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    dtype: str | None = Field(None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    eos_token_id: int | list[int] | None = None
    quantization_config: QuantizationConfig | None = None
    per_layer_config: dict[str, Any] | None = Field(None, max_length=0)

    @property
    def generates(self) -> bool:
        return self.architecture.endswith(_GENERATORS)

    @property
    def decoder_start(self) -> int | None:
        """If an encoder takes the prompt: the token that the decoder starts from."""
        return None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def state_shape(self) -> tuple[int, int]:
        """The layers that keep a recurrent state instead of pages, and the floats in each's."""
        return 0, 0

    @property
    def kv_layers(self) -> int:
        return self.num_hidden_layers - self.state_shape[0]

    @property
    def least_key_width(self) -> int:
        """The elements of a token's keys, in the layer that has the fewest."""
        return self.kv_heads * self.head_size

    @property
    def experts(self) -> int:
        """In each layer that routes tokens."""
        return 0

    @property
    def end_tokens(self) -> frozenset[int]:
        ids = self.eos_token_id
        return frozenset([ids] if isinstance(ids, int) else ids or ())

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return cls.normalise(fields)

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Brings the layouts that config.json has had into one."""
        if not isinstance(text := fields.get("text_config"), dict):
            return fields
        return fields | text | {key: fields[key] for key in _OUTER_FIELDS if key in fields}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        return self


class Scales(NamedTuple):
    embedding: float = 1.0
    update: float = 1.0
    """Of what each block adds to the residual stream."""
    logits: float = 1.0


class DecoderConfig(ModelConfig):
    rotates_in_part: ClassVar[bool] = False
    """Whether the family has a `partial_rotary_factor`."""

    intermediate_size: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: ActivationName = "silu"
    rope_parameters: RopeConfig
    attention_bias: bool = False
    mlp_bias: bool = False
    is_causal: Literal[True] = True

    @property
    def scales(self) -> Scales:
        return Scales()

    @property
    def least_key_width(self) -> int:
        styles = map(self.attention, range(self.num_hidden_layers))
        return min(style.kv_heads * style.head_dim for style in styles)

    def attention(self, layer: int) -> AttentionStyle:
        sizes = (self.hidden_size, self.num_attention_heads, self.kv_heads, self.head_size)
        return AttentionStyle(*sizes, self.rope_parameters, *[self.attention_bias] * 2)

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Before transformers 5, RoPE stood at the top level and in `rope_scaling`."""
        fields = super().normalise(fields)
        nested = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
        if not isinstance(nested, dict) or any(isinstance(v, dict) for v in nested.values()):
            raise ValueError("rope_scaling and rope_parameters must be objects of plain values")
        context = fields.get(key := "max_position_embeddings", cls.model_fields[key].default)
        outer = [(key, fields.get(key)) for key in ("rope_theta", "partial_rotary_factor")]
        # Later ones prevail, as in transformers.
        given = [(_ORIGINAL, context), *outer, *nested.items(), (_ORIGINAL, fields.get(_ORIGINAL))]
        return {**fields, "rope_parameters": {k: v for k, v in given if v is not None}}

    @model_validator(mode="after")
    def _extend_context(self) -> Self:
        """Qwen's instructions add YaRN to config.json, and leave the context there as it was."""
        if (rope := self.rope_parameters).rope_type == "yarn":
            stretched = int(rope.factor * rope.original_max_position_embeddings)
            self.max_position_embeddings = max(self.max_position_embeddings, stretched)
        return self

    @model_validator(mode="after")
    def _check_rope(self) -> Self:
        if self.rope_parameters.partial_rotary_factor != 1 and not self.rotates_in_part:
            raise ValueError("partial_rotary_factor must be 1")
        if self.rope_parameters.rotated(self.head_size) % 2:
            raise ValueError("the rotated part of head_dim is odd")
        return self


class WindowedConfig(DecoderConfig):
    """Of a family whose layers may see only a window of tokens."""

    sliding_window: PositiveInt | None = 4096
    layer_types: list[LayerType] | None = None

    def slides(self, layer: int) -> bool:
        return self.layer_types is None or self.layer_types[layer] == "sliding_attention"

    def attention(self, layer: int) -> AttentionStyle:
        window = self.sliding_window if self.slides(layer) else None
        return super().attention(layer)._replace(window=window)

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self
