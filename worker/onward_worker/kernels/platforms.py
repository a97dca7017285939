"""The kinds of device that a worker can run on."""

from collections.abc import Callable
from dataclasses import dataclass

from onward_protocol.errors import OnwardError


@dataclass(frozen=True)
class Platform:
    name: str
    device_type: str
    is_present: Callable[[], bool]
    kernels: str | None
    """The module whose functions replace the portable operations of the same name."""


PLATFORMS = (
    Platform("cpu", "cpu", lambda: True, "onward_worker.kernels.cpu"),
    Platform("portable", "cpu", lambda: True, None),
)


def detect(name: str = "auto") -> Platform:
    """The platform of this name, or for "auto" the first one that is present."""
    candidates = [platform for platform in PLATFORMS if name in ("auto", platform.name)]
    if not candidates:
        known = ", ".join(platform.name for platform in PLATFORMS)
        raise OnwardError(f"unknown device {name!r}; the supported ones are auto, {known}")
    for platform in candidates:
        if platform.is_present():
            return platform
    raise OnwardError(f"no {name} device was found")
