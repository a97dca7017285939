"""What a model's files say about pooling, in the layouts that sentence-transformers has had.

A value that onward cannot honour fails validation, which names the field.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Field,
    PositiveInt,
    RootModel,
    model_validator,
)
from pydantic_core import from_json

from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles
from onward_worker.models.registry import Settings, validate

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
_OLD_FLAGS: dict[str, Mode] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


def _class_name(path: Any) -> Any:
    """Classes have moved within these two packages. Any other's is unknown, whatever its name."""
    is_known = isinstance(path, str) and path.startswith(("torch.", "sentence_transformers."))
    return path.rpartition(".")[2] if is_known else path


ActivationName = Literal["Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU"]
_Activation = Annotated[ActivationName, BeforeValidator(_class_name)]
_NoEffect = dict[Literal["padding_side", "trust_remote_code"], Any]


class Module(BaseModel):
    type: Annotated[
        Literal["Transformer", "Pooling", "Dense", "Normalize", "Dropout"],
        BeforeValidator(_class_name),
    ]
    path: str = ""


class Modules(RootModel[list[Module]]):
    """modules.json"""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        kinds = [module.type for module in self.root]
        if self.root[:1] != [Module(type="Transformer")]:
            raise ValueError("the first module must be the Transformer in the model's own folder")
        if kinds[1:2] not in ([], ["Pooling"]) or {"Transformer", "Pooling"} & set(kinds[2:]):
            raise ValueError(f"the modules cannot run in the order {', '.join(kinds)}")
        return self


class TransformerSettings(BaseModel):
    """sentence_bert_config.json"""

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] | None = None
    modality_config: dict[Literal["text"], Any] = {}
    processing_kwargs: _NoEffect | None = None
    tokenizer_args: _NoEffect = {}
    processor_kwargs: _NoEffect = {}
    config_args: _NoEffect = {}
    config_kwargs: _NoEffect = {}
    query_length: None = None
    document_length: None = None


class TokenizerSettings(BaseModel):
    """tokenizer_config.json"""

    model_max_length: float = Field(float("inf"), ge=1)


class PoolingSettings(BaseModel):
    pooling_mode: list[Mode] = Field(min_length=1)
    """Their results are joined."""
    include_prompt: bool = True

    @model_validator(mode="before")
    @classmethod
    def _list_modes(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        flagged = [mode for flag, mode in _OLD_FLAGS.items() if fields.get(f"pooling_mode_{flag}")]
        modes = fields.get("pooling_mode", flagged or "mean")
        return fields | {"pooling_mode": [modes] if isinstance(modes, str) else modes}


class DenseSettings(BaseModel):
    out_features: PositiveInt
    bias: bool = True
    activation_function: _Activation = "Tanh"
    use_residual: Literal[False] = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class WholeSettings(BaseModel):
    """config_sentence_transformers.json"""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: _Activation | None = None


class ModelSettings(BaseModel):
    """What only pooling reads of config.json."""

    id2label: dict[str, Any] | None = None
    num_labels: int = 2
    pad_token_id: int | None = None
    activation: _Activation | None = Field(
        None,
        validation_alias=AliasChoices(
            AliasPath("sentence_transformers", "activation_fn"),
            "sbert_ce_default_activation_function",
        ),
    )
    is_causal: bool | None = None
    use_bidirectional_attention: Literal[False] | None = None
    auto_map: dict[str, Any] = {}


def read(kind: type[Settings], files: ModelFiles, name: str, *, needed: bool = False) -> Settings:
    path = files.require(name) if needed else files.find(name)
    try:
        fields = from_json(path.read_text("utf-8-sig")) if path else {}
    except (OSError, ValueError) as error:
        raise OnwardError(f"cannot read {path}: {error}") from error
    return validate(kind, fields, files, name)
