"""Finds a model's files, in a folder or on the Hugging Face Hub, for server and worker alike."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub  # It loads its parts when used, which a folder never needs.

from onward_protocol.errors import OnwardError

PIPELINE_INDEX = "model_index.json"
_ANNOUNCED_BYTES = 10_000_000


class ModelFiles:
    """The cache is tried first, so a model that has run once starts offline."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        if Path(model).suffix == ".safetensors" and Path(model).is_file():
            raise OnwardError(f"model {model} is a file: give its folder, {Path(model).parent}")
        self.name = model
        self._revision = revision
        self._on_hub = not Path(model).is_dir()
        self._last_failure = ""
        self.folder = Path(model)
        if self._on_hub:
            self.folder = self.require("config.json", PIPELINE_INDEX).parent
            # Every other file comes from the same commit, even if the branch has moved.
            self._revision = self.folder.name

    @property
    def is_pipeline(self) -> bool:
        """Whether it is in the format of diffusers, with a folder for each network."""
        has_config = (self.folder / "config.json").is_file()
        return not has_config and (self.folder / PIPELINE_INDEX).is_file()

    def find(self, *names: str) -> Path | None:
        """The first of these alternatives that is on disk, or else that can be downloaded."""
        if not self._on_hub:
            return next((self.folder / n for n in names if (self.folder / n).is_file()), None)
        try:
            cached = {
                n: hub.try_to_load_from_cache(self.name, n, revision=self._revision) for n in names
            }
        except hub.errors.HFValidationError:
            raise OnwardError(f"model {self.name} is neither a folder nor a hub name") from None
        for path in cached.values():
            if isinstance(path, str):
                return Path(path)
        for name in (name for name, known in cached.items() if known is None):
            try:
                return self._download(name)
            except Exception as error:  # Mirrors report a missing file in many ways.
                self._last_failure = f" ({_first_line(error)})"
        return None

    def require(self, *names: str) -> Path:
        path = self.find(*names)
        if path is None:
            wanted = " or ".join(names)
            raise OnwardError(f"cannot find {wanted} of model {self.name}{self._last_failure}")
        return path

    def shards(self, stem: str = "model") -> list[Path]:
        """The files of a network's weights. None is a pickle."""
        entry = self.require(f"{stem}.safetensors", f"{stem}.safetensors.index.json")
        if entry.suffix != ".json":
            return [entry]
        names = sorted(set(read_json(entry).get("weight_map", {}).values()))
        if not names or not all(name.endswith(".safetensors") for name in names):
            raise OnwardError(f"{entry} must name safetensors files, and no others")
        return [self.require(str(Path(stem).parent / name)) for name in names]

    def _download(self, name: str) -> Path:
        # Without a network this fails at once, where a download would keep retrying.
        with suppress(hub.errors.HfHubHTTPError):
            url = hub.hf_hub_url(self.name, name, revision=self._revision)
            size = hub.get_hf_file_metadata(url).size
            if size and size >= _ANNOUNCED_BYTES:  # The hub draws its bar only on a terminal.
                print(f"onward: downloading {name} ({size / 1e6:,.0f} MB)", file=sys.stderr)
        return Path(hub.hf_hub_download(self.name, name, revision=self._revision))


def _first_line(error: Exception) -> str:
    return str(error.__cause__ or error).partition("\n")[0] or type(error).__name__


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise OnwardError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise OnwardError(f"{path} does not hold a JSON object")
    return content
