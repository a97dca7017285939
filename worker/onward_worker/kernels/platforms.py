"""The kinds of device that a worker can run on."""

import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata, util
from typing import Any

import torch

from onward_protocol.errors import OnwardError

_CPU_KERNELS = "onward_worker.kernels.cpu"
_TRITON_KERNELS = "onward_worker.kernels.triton"


@dataclass(frozen=True)
class Platform:
    name: str
    device_type: str
    is_present: Callable[[], bool]
    kernels: str | None = None
    """The module whose kernels replace portable operations. See `dispatch`."""
    deterministic_kernels: str | None = None
    """The module that replaces those of them whose results depend on the batch."""
    collectives: str = "gloo"
    graph_class: str | None = None
    """Its name in `runtime`. Without one, steps run eagerly."""
    recorded: bool = False
    """Whether the kernels record a step themselves, once for every batch."""
    runtime_module: str | None = None
    packs_weights: bool = False
    """Whether the kernels keep weights in a format of their own, which may be narrow integers."""
    batch_invariant: bool = False
    """Whether a row's bits never depend on its batch, even without `--deterministic`."""

    @property
    def uses_numba(self) -> bool:
        """Only then may `kernels.cpu` be imported: Numba is slow to load, and large."""
        return self.kernels == _CPU_KERNELS

    @property
    def uses_triton(self) -> bool:
        return self.kernels == _TRITON_KERNELS

    @functools.cached_property
    def runtime(self) -> Any:
        """Events, graphs and memory figures, under the names that `torch.cuda` gives them."""
        if self.runtime_module:
            return importlib.import_module(self.runtime_module)
        return torch.get_device_module(self.device_type)

    @functools.cached_property
    def is_accelerator(self) -> bool:
        """Whether the device has its own memory, and works while the host goes on."""
        return self.runtime is not torch.cpu

    def take_device(self, index: int, count: int) -> None:
        if count > (present := self.runtime.device_count()):
            raise OnwardError(f"{count} workers need as many {self.name} devices; found {present}")
        self.runtime.set_device(index)


def _cuda(name: str, is_vendors_build: Callable[[], object], triton: bool = False) -> Platform:
    """Several vendors' builds of torch call their device "cuda"."""
    return Platform(
        name,
        "cuda",
        lambda: torch.cuda.is_available() and bool(is_vendors_build()),
        kernels=_TRITON_KERNELS if triton else None,
        deterministic_kernels=f"{_TRITON_KERNELS}.deterministic" if triton else None,
        collectives="nccl",
        graph_class="CUDAGraph",
    )


def _extension(
    name: str, device_type: str, package: str, collectives: str, graph_class: str | None = None
) -> Platform:
    """Importing the vendor's package adds its device type to torch."""

    def is_present() -> bool:
        if util.find_spec(package.partition(".")[0]) is None:
            return False
        importlib.import_module(package)
        return bool(torch.get_device_module(device_type).is_available())

    return Platform(name, device_type, is_present, collectives=collectives, graph_class=graph_class)


PLATFORMS = (
    _extension("ascend", "npu", "torch_npu", "hccl", "NPUGraph"),
    _extension("mlu", "mlu", "torch_mlu", "cncl", "MLUGraph"),
    _extension("gcu", "gcu", "torch_gcu", "eccl"),
    _extension("hpu", "hpu", "habana_frameworks.torch", "hccl"),
    _cuda("dcu", lambda: "dtk" in metadata.version("torch")),
    _cuda("iluvatar", lambda: hasattr(torch, "corex")),
    _cuda("maca", lambda: getattr(torch.version, "maca", None)),
    _cuda("rocm", lambda: torch.version.hip, triton=True),
    _cuda("cuda", lambda: True, triton=True),
    Platform(
        "cpu",
        "cpu",
        lambda: True,
        kernels=_CPU_KERNELS,
        deterministic_kernels=_CPU_KERNELS,
        recorded=True,
        packs_weights=True,
        batch_invariant=True,
    ),
    Platform("portable", "cpu", lambda: True),
)


def detect(name: str = "auto") -> Platform:
    """The platform of this name, or for "auto" the first one that is present."""
    known = [*_plug_ins(), *PLATFORMS]
    candidates = [platform for platform in known if name in ("auto", platform.name)]
    if not candidates:
        names = ", ".join(platform.name for platform in known)
        raise OnwardError(f"unknown device {name!r}; the supported ones are auto, {names}")
    for platform in candidates:
        try:
            if platform.is_present():
                return platform
        except Exception as error:
            report_unusable(f"the {platform.name} platform", error)
    raise OnwardError(f"no {name} device was found")


def _plug_ins() -> list[Platform]:
    loaded = []
    for entry in metadata.entry_points(group="onward.platforms"):
        try:
            loaded.append(entry.load())
        except Exception as error:
            report_unusable(f"the {entry.name} platform", error)
    return loaded


def report_unusable(what: str, error: Exception) -> None:
    """A vendor's code can fail in any way. That never stops the worker, and is never silent."""
    print(f"onward: going on without {what}: {type(error).__name__}: {error}", file=sys.stderr)
