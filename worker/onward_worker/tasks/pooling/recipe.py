"""How one model turns hidden states into a vector, gathered from its files."""

import math
from dataclasses import dataclass, field

from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.limits import NamedPrompt, TextPreprocessing
from onward_worker.models.config import ModelConfig
from onward_worker.models.encoder import EncoderConfig
from onward_worker.models.registry import unsupported
from onward_worker.tasks.pooling import settings
from onward_worker.tasks.pooling.settings import ActivationName, DenseSettings, Mode, read

MODULES = "modules.json"


@dataclass(frozen=True)
class Dense:
    folder: str
    settings: DenseSettings


@dataclass(frozen=True)
class Normalize:
    pass


@dataclass
class Recipe:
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


def read_recipe(files: ModelFiles, config: ModelConfig) -> Recipe:
    own = read(settings.ModelSettings, files, "config.json")
    is_encoder = isinstance(config, EncoderConfig)
    scores = config.architecture.endswith("ForSequenceClassification")
    if own.is_causal is False and not is_encoder:
        raise unsupported(files, "is_causal = false", "a decoder's attention must be causal")
    if (code := "AutoModelForSequenceClassification" if scores else "AutoModel") in own.auto_map:
        raise unsupported(files, f"auto_map.{code}", "onward runs no code that comes with a model")

    modules = (
        read(settings.Modules, files, MODULES, needed=True).root if files.find(MODULES) else []
    )
    transformer, whole = settings.TransformerSettings(), settings.WholeSettings()
    if modules:
        transformer = read(settings.TransformerSettings, files, "sentence_bert_config.json")
        whole = read(settings.WholeSettings, files, "config_sentence_transformers.json")
    pooling = settings.PoolingSettings(pooling_mode=["mean" if is_encoder else "lasttoken"])
    if modules[1:]:
        name = f"{modules[1].path}/config.json"
        pooling = read(settings.PoolingSettings, files, name, needed=True)

    tokenizer = read(settings.TokenizerSettings, files, "tokenizer_config.json")
    longest = transformer.max_seq_length or tokenizer.model_max_length
    prompts = tuple(NamedPrompt(name, text or "") for name, text in whole.prompts.items())
    default = whole.prompts.get(whole.default_prompt_name or "") or ""
    text = TextPreprocessing(
        transformer.do_lower_case, prompts, default, not pooling.include_prompt
    )
    context = math.floor(min(longest, config.max_position_embeddings))
    recipe = Recipe(context, pooling.pooling_mode, text, size=whole.truncate_dim)

    if modules[1:]:  # The modules say all, whatever head the checkpoint has.
        recipe.stages = [_stage(files, m) for m in modules[2:] if m.type != "Dropout"]
    elif scores:
        if (labels := len(own.id2label or ()) or own.num_labels) != 1:
            raise unsupported(files, f"num_labels = {labels}", "a reranker gives one score")
        recipe.score_activation = whole.activation_fn or own.activation or "Sigmoid"
        recipe.modes, recipe.padding = (
            (["cls"], None) if is_encoder else (["lasttoken"], own.pad_token_id)
        )
    else:
        recipe.stages = [Normalize()]
    return recipe


def _stage(files: ModelFiles, module: settings.Module) -> Dense | Normalize:
    if module.type == "Normalize":
        return Normalize()
    return Dense(module.path, read(DenseSettings, files, f"{module.path}/config.json", needed=True))
