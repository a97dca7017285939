"""Which GGUF file a model's name means: a path, or a folder or repository and a tag."""

import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from onward_protocol.errors import OnwardError

MAGIC = b"GGUF"
_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TAG = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d\w*|(?:BF|FP?)(?:16|32)|(?:MX|NV)FP4\w*)(?=[-.]|$)",
    re.IGNORECASE,
)
_COMPANION = re.compile(r"mmproj|^(\.|mtp-|imatrix|(?!.*Q\d).*[-._]imatrix\.gguf$)", re.IGNORECASE)
"""Files that are not models. An imatrix has no Q tag, and macOS leaves ._ files beside copies."""


def is_gguf(path: str) -> bool:
    """Whether it is such a file. Some caches store them with no suffix."""
    if not os.path.isfile(path):  # noqa: PTH113
        return False
    if path.lower().endswith(".gguf") or not os.access(path, os.R_OK):
        return path.lower().endswith(".gguf")
    with Path(path).open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def split_tag(model: str) -> tuple[str, str]:
    """The file, folder or repository, and the tag after it, which is empty if there is none."""
    source, _, tag = model.rpartition(":")
    return (source, tag) if source and tag and not os.path.exists(model) else (model, "")  # noqa: PTH110


def is_split(name: str) -> bool:
    return len(split_names(name)) > 1


def split_names(name: str) -> list[str]:
    """Of all the files of a model, from that of any one."""
    if not (split := _SPLIT.search(name)) or not int(split[2]):
        return [name]
    return [_SPLIT.sub(f"-{n + 1:05}-of-{split[2]}", name) for n in range(int(split[2]))]


def names_in(folder: Path) -> list[str]:
    """Repositories keep a model that is split in a folder of its own."""
    paths = itertools.chain(folder.glob("*.[gG][gG][uU][fF]"), folder.glob("*/*-of-*.gguf"))
    return [str(path.relative_to(folder)) for path in paths]


def tagged(names: Iterable[str], tag: str) -> list[str]:
    """The first file of each model that has just this tag or name, or of every one if no tag."""
    firsts = {_SPLIT.sub(r"-00001-of-\2", n) for n in names if n.lower().endswith(".gguf")}
    if named := [name for name in firsts if name.lower() == tag.lower()]:
        return named
    models = sorted(name for name in firsts if not _COMPANION.search(Path(name).name))
    return [name for name in models if tag.lower() in ("", _tag_of(name).lower())]


def choose(names: list[str], tag: str, source: str) -> str | None:
    """None if there is no model among them. As in llama.cpp, Q4_K_XL also finds UD-Q4_K_XL."""
    models = tagged(names, "")
    found = tagged(names, tag) or tagged(names, f"UD-{tag}")
    if len(found) == 1 or not models:
        return next(iter(found), None)
    tags = [_tag_of(name) for name in found or models]
    options = tags if len({tag.lower() for tag in tags}) == len(tags) else found or models
    fault = "several GGUF models" if found else "no GGUF model"
    raise OnwardError(
        f"{source} has {fault}{f' with the tag {tag}' if tag else ''}: give one of "
        f"{', '.join(options)}, as in {source}:{options[0]}"
    )


def usual_names(repository: str, tag: str) -> list[str]:
    """For a mirror of the hub that does not list files."""
    if tag.lower().endswith(".gguf"):
        return [tag]
    stem = re.sub(r"[-_.]gguf$", "", Path(repository).name, flags=re.IGNORECASE)
    spellings = itertools.product((stem, stem.lower()), "-.", (tag.upper(), tag.lower()))
    return list(dict.fromkeys(f"{''.join(parts)}.gguf" for parts in spellings))


def _tag_of(name: str) -> str:
    stem = Path(_SPLIT.sub("", name)).stem
    return str([stem, *_TAG.findall(stem)][-1])
