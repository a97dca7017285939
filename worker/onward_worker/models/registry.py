"""Which family runs which checkpoint."""

import functools
import importlib
import pkgutil
import re
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles, first_fault, read_json
from onward_worker.models import families
from onward_worker.models.base import Model
from onward_worker.models.config import ModelConfig

Settings = TypeVar("Settings", bound=BaseModel)

_TASK = re.compile("(ForCausalLM|ForConditionalGeneration|ForSequenceClassification|Model)$")


@functools.cache
def known_families() -> dict[str, type[Model]]:
    """By architecture. Every file in `families` is searched, so a new one needs no entry here."""
    files = pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    return {
        architecture: family
        for file in files
        for family in vars(importlib.import_module(file.name)).values()
        if isinstance(family, type) and issubclass(family, Model)
        for architecture in vars(family).get("architectures", ())
    }


def identify(files: ModelFiles) -> tuple[type[Model], ModelConfig]:
    fields = read_json(files.require("config.json"))
    match fields.get("architectures"):
        case [str(architecture), *_]:
            pass
        case _:
            raise OnwardError(
                f"the architecture of {files.name} is not supported, or not given: its config.json "
                "must name the model's class in a list, "
                'such as "architectures": ["LlamaForCausalLM"]'
            )
    family = known_families().get(_TASK.sub("", architecture))
    if family is None or family.leaves_to_transformers(fields):
        family = _fallback(architecture)
    if family is None:
        raise OnwardError(
            f"the architecture of {files.name}, {architecture}, is not supported; "
            f"onward runs {', '.join(known_families())} and the decoders in transformers"
        )
    return family, validate(family.config_class, fields | {"architecture": architecture}, files)


def validate(
    kind: type[Settings], fields: object, files: ModelFiles, name: str = "config.json"
) -> Settings:
    """The error names the first value that onward cannot honour."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        field, reason = first_fault(error)
        raise unsupported(files, field, reason, name) from None
    except (TypeError, AttributeError) as error:  # A family may use a value before it is checked.
        raise unsupported(files, "the type of a value", str(error), name) from None


def unsupported(files: ModelFiles, what: str, why: str, name: str = "config.json") -> OnwardError:
    return OnwardError(f"{what} in the {name} of {files.name} is not supported: {why}")


def _fallback(architecture: str) -> type[Model] | None:
    # Importing transformers takes seconds, which the families need not pay.
    from onward_worker.models.fallback.config import is_implemented
    from onward_worker.models.fallback.model import Fallback

    return Fallback if is_implemented(architecture) else None
