"""What a model's authors ask of generation: where it stops, and how it samples by default."""

from pydantic import BaseModel, Field, ValidationError

from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles, first_fault, read_json


class Defaults(BaseModel, allow_inf_nan=False):
    """For the fields that a request leaves out. Those that the model leaves out are OpenAI's."""

    temperature: float = Field(1.0, ge=0, le=1000)
    top_k: int = Field(0, ge=-1, lt=2**31)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    max_new_tokens: int | None = Field(None, ge=1)


def read_defaults(files: ModelFiles) -> Defaults:
    path = files.find("generation_config.json")
    given = {k: v for k, v in (read_json(path) if path else {}).items() if v is not None}
    if given.get("do_sample") is False:
        given["temperature"] = 0
    try:
        return Defaults.model_validate(given)
    except ValidationError as error:
        field, reason = first_fault(error)
        raise OnwardError(f"{path} has a bad {field}: {reason}") from error


def read_stop_token_ids(files: ModelFiles, eos_token_id: int | None) -> tuple[int, ...]:
    paths = [files.require("config.json"), files.find("generation_config.json")]
    entries = [eos_token_id, *(read_json(path).get("eos_token_id") for path in paths if path)]
    tokens = [t for entry in entries for t in (entry if isinstance(entry, list) else [entry])]
    return tuple(sorted({token for token in tokens if isinstance(token, int)}))
