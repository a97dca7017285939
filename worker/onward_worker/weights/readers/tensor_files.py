"""The tensors in safetensors files, just as they are stored."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from onward_protocol.errors import OnwardError
from onward_worker.weights.checkpoint import StoredTensor

_MAX_MAPPED_BYTES = 32 << 20


def read_tensor_files(paths: Sequence[Path]) -> dict[str, StoredTensor]:
    tensors, mapper = {}, _Mapper()
    for path in paths:
        try:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    shape = tuple(file.get_slice(name).get_shape())
                    tensors[name] = StoredTensor(shape, functools.partial(mapper.load, path, name))
        except (OSError, SafetensorError) as error:
            raise OnwardError(f"cannot read {path}: {error}") from error
    return tensors


class _Mapper:
    def __init__(self) -> None:
        self._open = functools.lru_cache(1)(_open)
        self._mapped_bytes = 0

    def load(self, path: Path, name: str) -> Tensor:
        tensor: Tensor = self._open(path).get_tensor(name)
        # Opening reads a list of all tensors, but closing lets pages leave this process's memory.
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _MAX_MAPPED_BYTES:
            self._open.cache_clear()
            self._mapped_bytes = 0
        return tensor


def _open(path: Path) -> Any:
    return safe_open(path, "pt")
