"""Images drawn by a diffusion transformer.

An image is a sequence with a placeholder token for each denoising step, and a row to report it. So
it is batched, cancelled and recovered like any other.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from onward_protocol.arrays import I32, U8Image
from onward_protocol.bounds import Group, Part, check_range
from onward_protocol.errors import ProtocolError

if TYPE_CHECKING:
    from onward_protocol.control import WorkerInfo
    from onward_protocol.forward import ForwardInput
    from onward_protocol.requests import Submit

MAX_DENOISING_STEPS = 1000


@dataclass(frozen=True, slots=True)
class Painter:
    """A worker that draws."""

    size_multiple: int


@dataclass(frozen=True, slots=True)
class Drawing(Part):
    prompt: bytes
    """As UTF-8."""
    width: int
    height: int
    seed: int

    @property
    def nbytes(self) -> int:
        return len(self.prompt)

    def check(self, request: Submit, limits: WorkerInfo) -> None:
        self.check_values(limits)

    def check_values(self, limits: WorkerInfo) -> None:
        if limits.painter is None:
            raise ProtocolError("this model draws no images")


@dataclass(frozen=True, slots=True)
class DrawingStart:
    """An image that is new to its slot, where the worker then keeps its latents."""

    sequence: int
    drawing: Drawing


@dataclass(frozen=True, slots=True)
class Diffusion(Group):
    """Each sequence takes one step. Its position says which."""

    slots: I32
    starts: tuple[DrawingStart, ...] = ()

    def check(self, batch: ForwardInput, limits: WorkerInfo) -> None:
        check_range("slots", self.slots, batch.meta.num_sequences, 0, limits.max_num_seqs - 1)
        for start in self.starts:
            start.drawing.check_values(limits)


@dataclass(frozen=True, slots=True)
class Drawn:
    row: int
    """Of its last step."""
    pixels: U8Image
