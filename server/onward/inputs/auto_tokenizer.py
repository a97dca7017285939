"""Loads the tokenizer that transformers' AutoTokenizer gives, without importing torch.

The class matters, since some replace the rules in tokenizer.json, and the files often name a wrong
one. AutoTokenizer knows which, but it imports torch if it can, and transformers cannot use torch
again once it has been refused. So a process that may yet want torch asks a child for the class.
"""

import codecs
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles, read_json

if TYPE_CHECKING:  # It takes a second to import, so it waits until the worker is loading too.
    from transformers import PreTrainedTokenizerFast

_FILES = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


def shut_out_torch() -> None:
    """For a process of our own: from now on, torch seems not to be installed."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Or it would say so.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def load_pretrained(files: ModelFiles) -> "PreTrainedTokenizerFast":
    if files.gguf:
        return _load_embedded(files)
    _fetch(files)
    with TemporaryDirectory() as folder:
        names = [p.relative_to(files.folder) for name in _FILES for p in files.folder.glob(name)]
        paths = [path for name in names if (path := files.on_disk(str(name)))]
        for path in paths:  # transformers cannot read past a BOM.
            copy = folder / path.relative_to(files.folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        try:
            load = _load_here if "torch" in sys.modules else _load_as_child_chooses
            pretrained: PreTrainedTokenizerFast = load(folder, files.name)
        except Exception as error:  # The tokenizers library raises nothing narrower.
            for path in paths:  # The libraries do not say which file they could not read.
                if path.suffix == ".json":
                    read_json(path)
            cause = " ".join(str(error).split())
            raise OnwardError(
                f"cannot load the tokenizer of model {files.name}: {cause}"
            ) from error
    if not pretrained.is_fast:
        name = type(pretrained).__name__
        raise OnwardError(f"model {files.name} needs {name}, which does not read tokenizer.json")
    return pretrained


def _load_embedded(files: ModelFiles) -> "PreTrainedTokenizerFast":
    """A GGUF file's rules are llama.cpp's, so no class may replace them."""
    from transformers import TokenizersBackend

    with TemporaryDirectory() as folder:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            Path(folder, name).write_bytes(files.require(name).read_bytes())
        try:
            pretrained: PreTrainedTokenizerFast = TokenizersBackend.from_pretrained(folder)
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise OnwardError(
                f"cannot load the tokenizer of model {files.name}: {error}"
            ) from error
    return pretrained


def _fetch(files: ModelFiles) -> None:
    """Asking only for the files that can matter keeps a cached model off the network."""
    files.require("tokenizer.json")
    config_path = files.find("tokenizer_config.json")
    config = read_json(config_path) if config_path else {}
    if "chat_template" not in config:
        files.find("chat_template.jinja")
    if "added_tokens_decoder" not in config and "backend" not in config:
        files.find("special_tokens_map.json")


def _load_here(folder: str, model: str) -> Any:
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig, TokenizersBackend

    given = read_json(Path(folder, "config.json"))
    model_type = str(given.get("model_type"))
    kind = CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else PreTrainedConfig  # noqa: SIM401
    # The choice depends only on names. The rest of the config is the worker's to validate.
    config = object.__new__(kind)
    names = {key: given[key] for key in given.keys() & {"model_name", "tokenizer_class"}}
    vars(config).update(names, model_type=model_type, _name_or_path=model)
    try:
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
    return TokenizersBackend.from_pretrained(folder)  # A model's own code is never run.


def _load_as_child_chooses(folder: str, model: str) -> Any:
    command, pipe = [sys.executable, "-P", "-m", __name__, folder, model], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as child:
        import transformers.tokenization_utils_tokenizers  # While the child does the same.

        name, errors = child.communicate()
    if child.returncode:
        raise OnwardError(errors.strip().rpartition("\n")[2])
    return getattr(transformers, name.strip()).from_pretrained(folder)


def _print_class(folder: str, model: str) -> None:
    shut_out_torch()
    from transformers import PreTrainedTokenizerBase

    # The parent will do the loading.
    PreTrainedTokenizerBase.from_pretrained = classmethod(lambda kind, *_, **__: kind)  # type: ignore[assignment, method-assign]
    print(_load_here(folder, model).__name__)


if __name__ == "__main__":
    _print_class(*sys.argv[1:])
