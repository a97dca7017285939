"""How a model turns hidden states into a vector, read from the files of sentence-transformers.

A value that onward cannot honour fails validation, which names the field.
"""

import math
from dataclasses import dataclass, field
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
from onward_protocol.hub.model_files import MODULES, ModelFiles
from onward_protocol.limits import NamedPrompt, TextPreprocessing
from onward_worker.models.config import ModelConfig
from onward_worker.models.encoder import EncoderConfig
from onward_worker.models.registry import Settings, unsupported, validate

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


class PipelineSettings(BaseModel):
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


def _read(kind: type[Settings], files: ModelFiles, name: str, *, needed: bool = False) -> Settings:
    path = files.require(name) if needed else files.find(name)
    try:
        fields = from_json(path.read_text("utf-8-sig")) if path else {}
    except (OSError, ValueError) as error:
        raise OnwardError(f"cannot read {path}: {error}") from error
    return validate(kind, fields, files, name)


@dataclass(frozen=True)
class Dense:
    folder: str
    settings: DenseSettings


@dataclass(frozen=True)
class Normalize:
    pass


@dataclass
class PoolerConfig:
    context: int
    modes: list[Mode]
    text: TextPreprocessing
    stages: list[Dense | Normalize] = field(default_factory=list)
    size: int | None = None
    """If the vector is cut short."""
    score_activation: ActivationName | None = None
    """Of a cross-encoder."""
    padding: int | None = None
    """A decoder's classifier reads the last token that is not this one."""


def read_pooler_config(files: ModelFiles, config: ModelConfig) -> PoolerConfig:
    own = _read(ModelSettings, files, "config.json")
    is_encoder = isinstance(config, EncoderConfig)
    scores = config.architecture.endswith("ForSequenceClassification")
    if own.is_causal is False and not is_encoder:
        raise unsupported(files, "is_causal = false", "a decoder's attention must be causal")
    if (code := "AutoModelForSequenceClassification" if scores else "AutoModel") in own.auto_map:
        raise unsupported(files, f"auto_map.{code}", "onward runs no code that comes with a model")

    modules = _read(Modules, files, MODULES, needed=True).root if files.find(MODULES) else []
    transformer, pipeline = TransformerSettings(), PipelineSettings()
    if modules:
        transformer = _read(TransformerSettings, files, "sentence_bert_config.json")
        pipeline = _read(PipelineSettings, files, "config_sentence_transformers.json")
    pooling = PoolingSettings(pooling_mode=["mean" if is_encoder else "lasttoken"])
    if modules[1:]:
        name = f"{modules[1].path}/config.json"
        pooling = _read(PoolingSettings, files, name, needed=True)

    tokenizer = _read(TokenizerSettings, files, "tokenizer_config.json")
    longest = transformer.max_seq_length or tokenizer.model_max_length
    prompts = tuple(NamedPrompt(name, text or "") for name, text in pipeline.prompts.items())
    default = pipeline.prompts.get(pipeline.default_prompt_name or "") or ""
    text = TextPreprocessing(
        transformer.do_lower_case, prompts, default, not pooling.include_prompt
    )
    context = math.floor(min(longest, config.max_position_embeddings))
    pooler = PoolerConfig(context, pooling.pooling_mode, text, size=pipeline.truncate_dim)

    if modules[1:]:  # The modules say all, whatever head the checkpoint has.
        pooler.stages = [_stage(files, m) for m in modules[2:] if m.type != "Dropout"]
    elif scores:
        if (labels := len(own.id2label or ()) or own.num_labels) != 1:
            raise unsupported(files, f"num_labels = {labels}", "a reranker gives one score")
        pooler.score_activation = pipeline.activation_fn or own.activation or "Sigmoid"
        pooler.modes, pooler.padding = (
            (["cls"], None) if is_encoder else (["lasttoken"], own.pad_token_id)
        )
    else:
        pooler.stages = [Normalize()]
    return pooler


def _stage(files: ModelFiles, module: Module) -> Dense | Normalize:
    if module.type == "Normalize":
        return Normalize()
    return Dense(
        module.path, _read(DenseSettings, files, f"{module.path}/config.json", needed=True)
    )
