"""Which family runs which checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import ValidationError
from torch import nn

from onward_protocol.errors import OnwardError
from onward_protocol.model_files import ModelFiles, read_json
from onward_worker.layers.checkpoint import Checkpoint
from onward_worker.models.config import DecoderConfig
from onward_worker.models.llama import Llama, LlamaConfig
from onward_worker.models.mistral import MistralConfig


class Family(NamedTuple):
    config: type[DecoderConfig]
    build: Callable[[Any, Checkpoint, int], nn.Module]


FAMILIES = {
    "LlamaForCausalLM": Family(LlamaConfig, Llama),
    "MistralForCausalLM": Family(MistralConfig, Llama),
}


def identify(files: ModelFiles) -> tuple[Family, DecoderConfig]:
    fields = read_json(files.require("config.json"))
    architecture = str(next(iter(fields.get("architectures") or ()), "unnamed"))
    if architecture not in FAMILIES:
        raise OnwardError(
            f"the architecture of {files.name}, {architecture}, is not supported; "
            f"onward runs {', '.join(FAMILIES)}"
        )
    family = FAMILIES[architecture]
    try:
        return family, family.config.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"])) or "a value"
        raise OnwardError(
            f"{field} in the config.json of {files.name} is not supported: {fault['msg']}"
        ) from None
