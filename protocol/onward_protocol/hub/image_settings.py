"""The settings of a model's image processor: the server resizes by them, the worker normalises."""

from typing import Any

from onward_protocol.hub.model_files import ModelFiles, read_json


def read_image_settings(files: ModelFiles) -> dict[str, Any]:
    """Before transformers 5, they had a file of their own. A null leaves the default."""
    whole = files.find("processor_config.json")
    settings = read_json(whole).get("image_processor") if whole else None
    if not isinstance(settings, dict):
        settings = read_json(files.require("preprocessor_config.json"))
    return {name: value for name, value in settings.items() if value is not None}
