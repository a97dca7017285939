"""The fields of config.json that decoder families share."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from onward_worker.layers.rotary import RopeConfig


class DecoderConfig(BaseModel):
    """A value that onward cannot honour fails validation, which names the field."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    rope_parameters: RopeConfig
    dtype: str | None = Field(None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    eos_token_id: int | list[int] | None = None
    quantization_config: None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def window(self) -> int | None:
        """How many keys a query sees, if not all."""
        return None

    @property
    def end_tokens(self) -> frozenset[int]:
        ids = self.eos_token_id
        return frozenset([ids] if isinstance(ids, int) else ids or ())

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Before transformers 5, these stood at the top level and in `rope_scaling`."""
        nested = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
        if not isinstance(nested, dict):
            raise ValueError("rope_scaling and rope_parameters must be objects")
        outer = {
            key: fields[key] for key in ("rope_theta", "partial_rotary_factor") if key in fields
        }
        return {**fields, "rope_parameters": outer | nested}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        if self.head_size % 2:
            raise ValueError("head_dim is odd")
        return self
