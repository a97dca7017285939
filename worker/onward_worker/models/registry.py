"""Which family runs which checkpoint."""

import functools
import re

from pydantic import ValidationError

from onward_protocol.errors import OnwardError
from onward_protocol.model_files import ModelFiles, read_json
from onward_worker.discovery import classes_in
from onward_worker.models import families
from onward_worker.models.base import Model
from onward_worker.models.config import ModelConfig

_TASK = re.compile("(ForCausalLM|ForConditionalGeneration|ForSequenceClassification|Model)$")


@functools.cache
def known_families() -> dict[str, type[Model]]:
    return {
        architecture: family
        for family in classes_in(families.__name__, Model)
        for architecture in vars(family).get("architectures", ())
    }


def identify(files: ModelFiles) -> tuple[type[Model], ModelConfig]:
    fields = read_json(files.require("config.json"))
    architecture = str(next(iter(fields.get("architectures") or ()), "unnamed"))
    family = known_families().get(_TASK.sub("", architecture))
    if family is None or family.leaves_to_transformers(fields):
        family = _fallback(architecture)
    if family is None:
        raise OnwardError(
            f"the architecture of {files.name}, {architecture}, is not supported; "
            f"onward runs {', '.join(known_families())} and the decoders in transformers"
        )
    try:
        return family, family.config_class.model_validate(fields | {"architecture": architecture})
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"])) or "a value"
        reason = fault["msg"].removeprefix("Value error, ")
        if isinstance(fault["input"], str | float | int):
            field += f" = {fault['input']}"
        raise OnwardError(
            f"{field} in the config.json of {files.name} is not supported: {reason}"
        ) from None


def _fallback(architecture: str) -> type[Model] | None:
    # Importing transformers takes seconds, which the families need not pay.
    from onward_worker.models.fallback.config import is_implemented
    from onward_worker.models.fallback.model import Fallback

    return Fallback if is_implemented(architecture) else None
