"""The tensors in safetensors files and PyTorch's pickles, just as they are stored."""

import functools
import pickle
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from onward_protocol.errors import OnwardError
from onward_worker.weights.checkpoint import Shape

_MAX_MAPPED_BYTES = 32 << 20
_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class FileTensor(NamedTuple):
    name: str
    shape: Shape
    dtype: torch.dtype | str
    """A string if no reader takes it."""
    load: Callable[[], Tensor]
    """It may map the file, so it must not be changed in place."""

    def reshaped(self, *shape: int) -> "FileTensor":
        return self._replace(shape=shape, load=lambda: self.load().reshape(shape))


def read_tensor_files(paths: Sequence[Path]) -> dict[str, FileTensor]:
    mapper = _Mapper()
    return {
        tensor.name: tensor
        for path in paths
        for tensor in (_list_pickle if path.suffix == ".bin" else _list_safetensors)(path, mapper)
    }


class _Mapper:
    def __init__(self) -> None:
        self._open = functools.lru_cache(1)(_open)
        self._mapped_bytes = 0

    def load(self, path: Path, name: str) -> Tensor:
        tensor = self._open(path)(name)
        # Opening reads a list of all tensors, but closing lets pages leave this process's memory.
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _MAX_MAPPED_BYTES:
            self._open.cache_clear()
            self._mapped_bytes = 0
        return tensor


def _open(path: Path) -> Callable[[str], Tensor]:
    if path.suffix == ".bin":
        return _unpickle(path).__getitem__
    file: Any = safe_open(path, "pt")
    return file.get_tensor  # type: ignore[no-any-return]


def _list_safetensors(path: Path, mapper: _Mapper) -> Iterator[FileTensor]:
    try:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                entry, load = file.get_slice(name), functools.partial(mapper.load, path, name)
                dtype = _DTYPES.get(entry.get_dtype(), entry.get_dtype())
                yield FileTensor(name, tuple(entry.get_shape()), dtype, load)
    except (OSError, SafetensorError) as error:
        raise OnwardError(f"cannot read {path}: {error}") from error


def _list_pickle(path: Path, mapper: _Mapper) -> Iterator[FileTensor]:
    """A file that cannot be mapped is read once, and kept."""
    is_mapped = _can_map(path)
    for name, tensor in _unpickle(path).items():
        load = functools.partial(mapper.load, path, name) if is_mapped else tensor.detach
        yield FileTensor(name, tuple(tensor.shape), tensor.dtype, load)


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=_can_map(path))
    except pickle.UnpicklingError:  # Its message advises running the file's code.
        content = None
    except Exception as error:  # A damaged pickle fails in any way.
        cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise OnwardError(
            f"cannot read {path}, which is cut short or damaged: copy or download it again "
            f"({cause:.200})"
        ) from None
    if not isinstance(content, dict) or not all(map(_is_plain, content, content.values())):
        raise OnwardError(
            f"cannot read {path}, which is damaged, or holds more than named tensors: "
            "onward runs no code from a pickle"
        )
    return {name: tensor.detach() for name, tensor in content.items()}


def _is_plain(name: object, tensor: object) -> bool:
    if not (isinstance(name, str) and isinstance(tensor, Tensor)):
        return False
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def _can_map(path: Path) -> bool:
    """Files from before PyTorch 1.6 are not archives, and torch would map compressed bytes too."""
    try:
        with zipfile.ZipFile(path) as archive:
            return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
    except Exception:  # Loading it will say why, if it is damaged.
        return False
