"""Images drawn by a diffusion transformer.

An image is a sequence with a placeholder token for each denoising step, and a row to report it. So
it is batched, cancelled and recovered like any other.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from onward_protocol.arrays import I32, U8Image, ceil_div
from onward_protocol.bounds import BatchGroup, RequestPart, check_range, check_value
from onward_protocol.errors import ProtocolError

if TYPE_CHECKING:
    from onward_protocol.control import WorkerInfo
    from onward_protocol.forward import ForwardInput
    from onward_protocol.requests import Submit

MAX_DENOISING_STEPS = 1000
MAX_SIDE = 4096
MAX_AREA = 2048 * 2048
TOKEN_PIXELS = 16 * 16
REPAINTED = 128
_TEXT_COST = 256
"""About what a prompt adds to a step, in tokens."""


@dataclass(frozen=True, slots=True)
class DiffusionInfo:
    """A worker that draws."""

    pipeline: str
    prompt_tokens: int
    """The most that its text encoder reads."""
    size_multiple: int
    default_side: int
    default_steps: int
    default_guidance: float
    """0 if it takes none."""
    guidance_is_cfg: bool = False
    """If not, guidance is an input of the network."""
    resizes: bool = False
    """Whether it always draws the default area, and then resizes."""
    mask_stride: int = 0
    """An edit's mask is read at pixels this far apart. 0 if it cannot edit."""
    max_area: int = MAX_AREA
    max_steps: int = MAX_DENOISING_STEPS
    tokenizer: bytes = field(default=b"", repr=False)
    """The text encoder's, as a tokenizer.json, to refuse a long prompt before it queues."""
    lowercases: bool = False

    def clean(self, prompt: bytes) -> str:
        """As the tokenizer is given it."""
        return prompt.decode().lower().strip() if self.lowercases else prompt.decode()

    def tokens(self, width: int, height: int) -> int:
        return ceil_div(self.default_side**2 if self.resizes else width * height, TOKEN_PIXELS)

    def check_size(self, width: int, height: int) -> None:
        size, multiple = f"the size is {width}x{height}", self.size_multiple
        if any(side % multiple or not 0 < side <= MAX_SIDE for side in (width, height)):
            raise ProtocolError(f"{size}; sides must be multiples of {multiple}, up to {MAX_SIDE}")
        if width * height > self.max_area:
            raise ProtocolError(f"{size}; this server's limit is {self.max_area:,} pixels")


@dataclass(frozen=True, slots=True)
class DiffusionParams(RequestPart):
    prompt: bytes
    """As UTF-8."""
    width: int
    height: int
    tokens: int
    """As `DiffusionInfo.tokens` counts them."""
    seed: int
    steps: int
    guidance: float = 0.0
    """For a network that takes it as an input."""
    negative_prompt: bytes | None = None
    """With one, even an empty one, each step is pushed away from it by `cfg_scale`."""
    cfg_scale: float = 1.0
    original: U8Image | None = None
    """To edit. It is repainted where a fourth channel reaches REPAINTED."""
    skipped_steps: int = 0
    """An edit leaves out the noisiest ones, and has no placeholders for them."""

    @property
    def prompts(self) -> list[bytes]:
        return [prompt for prompt in (self.prompt, self.negative_prompt) if prompt is not None]

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.prompts)) + (0 if self.original is None else self.original.nbytes)

    @property
    def row_cost(self) -> int:
        return len(self.prompts) * (self.tokens + _TEXT_COST)

    def check(self, request: Submit, limits: WorkerInfo) -> None:
        self.check_values(limits)
        if len(request.parts) > 1 or len(request.prompt) != self.steps - self.skipped_steps:
            raise ProtocolError("a drawing comes with a token for each step, and nothing else")

    def check_values(self, limits: WorkerInfo) -> None:
        if (diffusion_info := limits.diffusion_info) is None:
            raise ProtocolError("this model draws no images")
        diffusion_info.check_size(self.width, self.height)
        check_value("steps", self.steps, 1, diffusion_info.max_steps)
        check_value("tokens", self.tokens, *[diffusion_info.tokens(self.width, self.height)] * 2)
        most_skipped = 0 if self.original is None else self.steps - 1
        check_value("skipped_steps", self.skipped_steps, 0, most_skipped)
        editable = (self.height, self.width, 4) if diffusion_info.mask_stride else None
        if self.original is not None and self.original.shape != editable:
            raise ProtocolError(
                f"{diffusion_info.pipeline} cannot edit {self.original.shape} pixels"
            )


@dataclass(frozen=True, slots=True)
class DiffusionStart:
    """An image that is new to its slot, where the worker then keeps its latents."""

    sequence: int
    diffusion_params: DiffusionParams


@dataclass(frozen=True, slots=True)
class Diffusion(BatchGroup):
    """Each sequence takes its next step."""

    slots: I32
    starts: tuple[DiffusionStart, ...] = ()

    def check(self, batch: ForwardInput, limits: WorkerInfo) -> None:
        sequences = batch.meta.num_sequences
        check_range("slots", self.slots, sequences, 0, limits.max_num_seqs - 1)
        check_range("query_lens", batch.attention.query_lens, sequences, 1, 1)
        if len(set(self.slots.tolist())) < sequences:
            raise ProtocolError("slots repeats a slot")
        for start in self.starts:
            check_value("a start's sequence", start.sequence, 0, sequences - 1)
            start.diffusion_params.check_values(limits)


@dataclass(frozen=True, slots=True)
class DiffusionOutput:
    row: int
    pixels: U8Image | None = None
    """After the last step."""
    fault: str | None = None
    """Why the image cannot be drawn. Each of its rows says so, until it is cancelled."""
