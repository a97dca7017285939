"""Which of transformers' models can run, as far as config.json tells."""

import sys
from typing import Any

import transformers
from pydantic import PositiveInt
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from onward_worker.models.config import LayerType, ModelConfig

_SHARED_FIELDS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_REFUSED_OPTIONS = (
    "is_encoder_decoder",
    "add_cross_attention",
    "alibi",
    "attn_logit_softcapping",
    "attention_chunk_size",
    "attn_temperature_tuning",
    "use_bidirectional_attention",
)


def is_implemented(architecture: str) -> bool:
    """Only transformers' own classes count, so a checkpoint's code never runs."""
    return architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


class FallbackConfig(ModelConfig):
    """The cache's sizes are estimates, until the model has shown its keys and values."""

    native: Any
    """transformers' own config."""
    layer_types: list[LayerType] | None = None
    attention_calls: PositiveInt | None = None

    @property
    def kv_layers(self) -> int:
        return self.attention_calls or self.num_hidden_layers

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        architecture = fields["architecture"]
        kind = getattr(transformers, architecture)
        if (model_type := fields.get("model_type")) != kind.config_class.model_type:
            raise ValueError(f"the model_type of {architecture} is not {model_type}")
        if not kind._can_set_attn_implementation():
            raise ValueError(f"{architecture} does not use transformers' attention interface")
        try:
            native = kind.config_class.from_dict(
                kind.config_class._decode_special_floats(fields | {"quantization_config": None})
            )
        except Exception as error:  # Its checks raise errors of many kinds.
            raise ValueError(" ".join(str(error).split())) from error
        text = native.get_text_config(decoder=True)
        if getattr(text, "num_attention_heads", None) is None:
            raise ValueError(f"{architecture} has no attention heads")
        for option in _REFUSED_OPTIONS:
            if getattr(native, option, None) or getattr(text, option, None):
                raise ValueError(f"{architecture} has {option}")
        names = (*_SHARED_FIELDS, "eos_token_id", "layer_types")
        return {
            **{key: fields.get(key) for key in ("architecture", "quantization_config")},
            **{name: getattr(text, name, None) for name in names},
            "dtype": fields.get("dtype") or fields.get("torch_dtype"),
            "num_key_value_heads": getattr(text, "num_key_value_heads", None),
            "max_position_embeddings": _context(text),
            "native": native,
        }


def _context(native: Any) -> int | None:
    """Past its original context, `longrope` turns every token of a batch by other angles.

    So does `dynamic`, but only past max_position_embeddings.
    """
    context: int | None = getattr(native, "max_position_embeddings", None)
    rope = getattr(native, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            context = each["original_max_position_embeddings"]
            print(f"onward: longrope limits the context to {context} tokens", file=sys.stderr)
    return context
