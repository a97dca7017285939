"""Finds a model's files, in a folder or on the Hugging Face Hub, for server and worker alike."""

import json
import os
import re
import sys
import threading
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub as hub  # It loads its parts when used, which a folder never needs.
from safetensors import SafetensorError, safe_open

from onward_protocol.errors import OnwardError
from onward_protocol.hub.file_watch import FileWatch
from onward_protocol.hub.gguf import names as gguf_names

if TYPE_CHECKING:
    from pydantic import ValidationError

    from onward_protocol.hub.gguf.model import GgufModel

PIPELINE_INDEX = "model_index.json"
MODULES = "modules.json"
POINTER_START = "version https://git-lfs.github.com/spec/"
POINTER_FAULT = "is a Git LFS pointer, not the file itself: run git lfs pull"
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = (_ADAPTER_CONFIG, "pytorch_lora_weights.safetensors")
"""As peft and diffusers save one."""
_SHARD_NUMBER = re.compile(r"-\d+(?=-of-\d+\.safetensors$)")
_ALWAYS_READ = re.compile(r"model\.(?:embed_tokens|norm|layers\.(\d{1,9})\..+)\.weight")
_GGUF_PIN = re.compile("([0-9a-f]{40})/(.+)")
_ANNOUNCED_BYTES = 10_000_000
_PROBE_SECONDS = 2
_absent: set[tuple[str, str | None, str]] = set()
"""What `ask_ahead` has learnt, by repository, commit and name."""


class ModelFiles:
    """The cache is tried first, so a model that has run once starts offline."""

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        *,
        pin: str | None = None,
        watch: FileWatch | None = None,
        role: str = "the model",
    ) -> None:
        """`pin` is an earlier instance's. Each file that is found joins `watch`, under `role`."""
        is_weights = Path(model).suffix in (".safetensors", ".bin") and Path(model).is_file()
        if is_weights and not gguf_names.is_gguf(model):
            raise OnwardError(f"model {model} is a file: give its folder, {Path(model).parent}")
        self.name, (self._source, tag) = model, gguf_names.split_tag(model)
        self._revision, self._watch, self._role = pin or revision, watch, role
        self._last_failure, self._hub_is_down = "", False
        self._downloads: dict[str, str] = {}
        self.gguf: GgufModel | None = None
        was_local = pin is not None and Path(pin).is_absolute()
        self.folder = Path(pin if pin and was_local and Path(pin).exists() else self._source)
        self._on_hub = not (was_local if pin else is_local(model))
        if first := self._find_gguf(tag):
            self._open_gguf(first)
            return
        if self._on_hub:
            if (entry := self.find("config.json", PIPELINE_INDEX)) is None:
                raise self._explain_missing_config()
            # Every other file comes from the same commit, even if the branch has moved.
            self.folder, self._revision = entry.parent, entry.parent.name
        self.pin = self.folder.name if self._on_hub else str(self.folder.resolve())
        """The commit or the real folder, which stay when a branch or a link moves.

        For GGUF, the name of the file follows.
        """

    @property
    def is_pipeline(self) -> bool:
        """Whether it is in the format of diffusers, with a folder for each network."""
        has_config = (self.folder / "config.json").is_file()
        return not (self.gguf or has_config) and (self.folder / PIPELINE_INDEX).is_file()

    def find(self, *names: str) -> Path | None:
        """The first of these alternatives that is on disk, or else that can be downloaded."""
        if self.gguf or not self._on_hub:
            return next(filter(None, map(self.on_disk, names)), None)
        found = self._fetch_first(names)
        return found and self._take(*found)

    def on_disk(self, name: str) -> Path | None:
        """Like `find`, but it never asks the hub."""
        if self.gguf:
            return self.gguf.find(name)
        # Unlike Path's, this check takes a name that is too long.
        return self._take(name, path) if os.path.isfile(path := self.folder / name) else None  # noqa: PTH113

    def require(self, *names: str) -> Path:
        path = self.find(*names)
        if path is None:
            raise self._missing(*names)
        return path

    def refuse_adapter(self, part: str = ".") -> None:
        """transformers would apply one that lies beside the weights, so it cannot be ignored."""
        if self.gguf:
            return
        if part == "." and not (self.is_pipeline or (self.folder / "config.json").is_file()):
            raise self._explain_missing_config()
        name = str(Path(part, _ADAPTER_CONFIG))
        # A model whose weights are cached must not wait for a hub that is down.
        is_cached = self._on_hub and _has_weights(self.folder / part)
        if (not is_cached or self._answers_at_once(name)) and self.find(name):
            raise self._adapter(name)

    def digest(self, paths: Iterable[Path]) -> str | None:
        """Of files that have been found, if they are watched. Raises if one has changed since."""
        return "".join(map(self._watch.digest_of, paths)) if self._watch else None

    def unchanged(self) -> AbstractContextManager[None]:
        """For reading again while serving. Raises if the files are not those that were loaded."""
        return self._watch.unchanged() if self._watch else nullcontext()

    def shards(self, stem: str = "model", *, pickles: bool = True) -> list[Path]:
        """The files of a network's weights. They are pickles only if it has no safetensors."""
        safe = (f"{stem}.safetensors", f"{stem}.safetensors.index.json")
        pickle = Path(stem).with_name("pytorch_model.bin")
        others = (str(pickle), f"{pickle}.index.json") if pickles else ()
        if (entry := self.find(*safe) or self.find(*others)) is None:
            raise self._missing(*safe, *others[:1])
        if entry.suffix != ".json":
            return [_whole_shard(entry)]
        names = (str(Path(stem).parent / name) for name in _shard_names(entry))
        return [_whole_shard(self.require(name)) for name in names]

    def _fetch_first(self, names: Collection[str]) -> tuple[str, Path] | None:
        try:
            cached = {
                n: self._downloads.get(n)
                or hub.try_to_load_from_cache(self._source, n, revision=self._revision)
                for n in names
            }
        except hub.errors.HFValidationError:
            raise OnwardError(f"model {self.name} is neither a folder nor a hub name") from None
        for name, path in cached.items():
            if isinstance(path, str):
                return name, Path(path)
        for name in (name for name, known in cached.items() if known is None):
            if (self._source, self._revision, name) in _absent:
                continue
            try:
                downloaded = self._download(name)
            except Exception as error:  # Mirrors report a missing file in many ways.
                self._last_failure = f" ({_first_line(error)})"
            else:
                self._downloads[name] = str(downloaded)
                return name, downloaded
        return None

    def _find_gguf(self, tag: str) -> str | None:
        """The first file in `folder` or on the hub, if the model is to be read from GGUF."""
        if tag and gguf_names.is_gguf(self._source):
            raise OnwardError(f"{self._source} is a file, and takes no tag: leave out :{tag}")
        if not self._on_hub and (file := self.folder).is_file():
            if gguf_names.is_split(file.resolve().name) and not gguf_names.is_split(file.name):
                file = file.resolve()  # The other splits lie beside the target of the link.
            self.folder = file.parent
            return file.name
        # A repository's name may end like a file's, but it has one slash and no such folder.
        is_path = self.name.count("/") != 1 or self.folder.parent.is_dir()
        if is_path and self._source.lower().endswith(".gguf") and not self.folder.is_dir():
            raise OnwardError(f"cannot find the file {self.name}")
        if self._on_hub and (pinned := _GGUF_PIN.fullmatch(self._revision or "")):
            self._revision = pinned[1]
            return pinned[2]
        if not tag and self._is_checkpoint():
            return None
        names = self._list_gguf(tag) if self._on_hub else gguf_names.names_in(self.folder)
        if (name := gguf_names.choose(names, tag, self._source)) is None and tag:
            raise self._missing(f"a GGUF file with the tag {tag}")
        return name

    def _is_checkpoint(self) -> bool:
        """A config alone does not show it: many publishers put one beside their GGUF files."""
        if self._on_hub:
            return not self._is_named_gguf and bool(self.find("config.json", PIPELINE_INDEX))
        has_config = (self.folder / "config.json").is_file()
        return self.is_pipeline or (has_config and _has_weights(self.folder))

    @property
    def _is_named_gguf(self) -> bool:
        return self.name.upper().endswith("-GGUF")

    def _list_gguf(self, tag: str) -> list[str]:
        """From the cache if it has the tag, or else from the hub."""
        cached = []
        with suppress(OSError, ValueError):
            options: dict[str, Any] = {"local_files_only": True, "allow_patterns": []}
            snapshot = hub.snapshot_download(self._source, revision=self._revision, **options)
            cached = [str(path.relative_to(snapshot)) for path in Path(snapshot).rglob("*")]
        if len(gguf_names.tagged(cached, tag)) == 1:
            return cached
        with suppress(Exception):  # No network, or a mirror that gives files only by name.
            return hub.HfApi().list_repo_files(self._source, revision=self._revision)
        if tag and not gguf_names.tagged(cached, f"UD-{tag}"):
            guesses = gguf_names.usual_names(self._source, tag)
            cached += islice((name for name in guesses if self._fetch_first([name])), 1)
        return cached

    def _open_gguf(self, first: str) -> None:
        from onward_protocol.hub.gguf.model import GgufModel  # Other formats need not wait for it.

        names, paths = gguf_names.split_names(first), list[Path]()
        for number, name in enumerate(names, 1):
            found = self._fetch_first([name]) if self._on_hub else (name, self.folder / name)
            if not found or not (path := found[1]).is_file():
                raise self._missing(name)
            if self._on_hub:  # The other splits come from the same commit.
                self.folder = path.parents[name.count("/")]
                self._revision = self.folder.name
            # Not by its name, which differs between a link and its target.
            paths.append(self._take(f"GGUF file {number}", path))
        self.gguf = GgufModel(paths)
        if self._on_hub:
            self.pin = f"{self._revision}/{names[0]}"
        else:  # Splits are found by their names, which the target of a link need not have.
            self.pin = str(self.folder.resolve() / names[0] if names[1:] else paths[0].resolve())

    def _take(self, name: str, path: Path) -> Path:
        if self._watch:
            self._watch.add(f"{name} of {self._role}", path)
        refuse_pointer(path)
        return path

    def _missing(self, *names: str) -> OnwardError:
        wanted = " or ".join(names)
        message = f"cannot find {wanted} of model {self.name}{self._last_failure}"
        if self._is_named_gguf:
            message += f": to choose a GGUF file, add its tag, as in {self.name}:Q4_K_M"
        return OnwardError(message)

    def _explain_missing_config(self) -> OnwardError:
        missing = self._missing("config.json", PIPELINE_INDEX)
        adapter = self.find(*_ADAPTER_FILES)
        return self._adapter(adapter.name) if adapter else missing

    def _adapter(self, name: str) -> OnwardError:
        return OnwardError(
            f"model {self.name} has an adapter ({name}), which onward cannot apply: "
            "merge it into the base weights, and save them in a folder of their own"
        )

    def _answers_at_once(self, name: str) -> bool:
        """Whether the cache, or else the hub at the first try, says if the file exists."""
        if hub.try_to_load_from_cache(self._source, name, revision=self._revision) is not None:
            return True
        if not self._hub_is_down and (self._source, self._revision, name) not in _absent:
            url = hub.hf_hub_url(self._source, name, revision=self._revision)
            try:
                with suppress(hub.errors.RemoteEntryNotFoundError):
                    hub.get_hf_file_metadata(url, timeout=_PROBE_SECONDS)
            except Exception:  # No network, a timeout, a rate limit, an outage.
                self._hub_is_down = True
        return not self._hub_is_down

    def _download(self, name: str) -> Path:
        # Without a network this fails at once, where a download would keep retrying.
        with suppress(hub.errors.HfHubHTTPError):
            url = hub.hf_hub_url(self._source, name, revision=self._revision)
            size = hub.get_hf_file_metadata(url).size
            if size and size >= _ANNOUNCED_BYTES:  # The hub draws its bar only on a terminal.
                print(f"onward: downloading {name} ({size / 1e6:,.0f} MB)", file=sys.stderr)
        return Path(hub.hf_hub_download(self._source, name, revision=self._revision))


def ask_ahead(model: str, revision: str | None) -> None:
    """Asks in the background for the files that a worker must know a cached model to lack.

    The hub's cache remembers a missing file, unless a mirror's 404 names no commit.
    """

    def ask(commit: str, name: str) -> None:
        with suppress(Exception):  # Whoever needs the file asks again.
            try:
                url = hub.hf_hub_url(model, name, revision=commit)
                hub.get_hf_file_metadata(url, timeout=_PROBE_SECONDS)
            except hub.errors.HfHubHTTPError as error:
                reply = error.response
                if reply.status_code == 404 and "X-Repo-Commit" not in reply.headers:
                    _absent.add((model, commit, name))

    if is_local(model):
        return
    with suppress(ValueError):  # It is no name on the hub, which loading will report.
        config = hub.try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(config, str):
            commit = Path(config).parent.name
            for name in (_ADAPTER_CONFIG, MODULES):
                if hub.try_to_load_from_cache(model, name, revision=commit) is None:
                    threading.Thread(target=ask, args=[commit, name], daemon=True).start()


def is_local(model: str) -> bool:
    """Whether it names a folder or a GGUF file on this machine, and not a model on the hub."""
    source, _ = gguf_names.split_tag(model)
    return os.path.isdir(source) or gguf_names.is_gguf(source)  # noqa: PTH112


def refuse_pointer(path: Path) -> None:
    """A clone that was made without Git LFS has a few lines of text for each large file."""
    try:
        with path.open("rb") as file:
            start = file.read(len(POINTER_START))
    except OSError as error:
        raise OnwardError(f"cannot read {path}: {error.strerror}") from None
    if start == POINTER_START.encode():
        raise OnwardError(f"{path} {POINTER_FAULT}")


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def _shard_names(index: Path) -> list[str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise OnwardError(f"the index {index} needs a weight_map that gives each tensor's file")
    suffix = Path(index.name.removesuffix(".index.json")).suffix
    for tensor, name in places.items():
        if not isinstance(name, str) or not name.endswith(suffix) or "\0" in name:
            raise OnwardError(
                f"the index {index} must name {suffix[1:]} files, and no others: "
                f"it has {name!r:.80} for {tensor:.80}"
            )
    names = set(places.values())
    # A tensor that is needed would only be missed once the others had loaded.
    series = {_SHARD_NUMBER.sub("", name) for name in names}
    for path in sorted(index.parent.glob("*-of-*.safetensors")):
        is_left_out = _SHARD_NUMBER.sub("", path.name) in series and path.name not in names
        if is_left_out and _fills_a_gap(path, places):
            raise OnwardError(f"the index {index} leaves out the shard {path.name}")
    return sorted(names)


def _fills_a_gap(shard: Path, listed: Collection[str]) -> bool:
    """An index may rightly drop others: a vision tower, an MTP layer, the last layers."""

    def layers(names: Iterable[str]) -> list[int]:
        return [int(match[1] or 0) for match in map(_ALWAYS_READ.fullmatch, names) if match]

    with suppress(OSError, SafetensorError), safe_open(shard, "numpy") as file:
        last = max(layers(listed), default=0)
        return any(layer <= last for layer in layers(set(file.keys()).difference(listed)))
    return False


def _whole_shard(path: Path) -> Path:
    """Opening it checks the header, and that the file is as long as that says."""
    if path.suffix == ".bin":  # Only torch can open it.
        return path
    try:
        with safe_open(path, "numpy"):
            return path
    except (OSError, SafetensorError) as error:
        raise OnwardError(
            f"cannot read {path}, which is cut short or damaged: copy or download it again "
            f"({error})"
        ) from None


def _first_line(error: Exception) -> str:
    return str(error.__cause__ or error).partition("\n")[0] or type(error).__name__


def first_fault(error: "ValidationError", whole: str = "a value") -> tuple[str, str]:
    """What is wrong in a file, and why. `whole` stands for a fault that is in no one field."""
    fault = error.errors()[0]
    what = ".".join(map(str, fault["loc"])) or whole
    if isinstance(fault["input"], str | float | int):
        what += f" = {fault['input']!s:.80}"
    return what, fault["msg"].removeprefix("Value error, ")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise OnwardError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise OnwardError(f"cannot read {path}, which is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise OnwardError(f"{path} does not hold a JSON object")
    return content
