"""What the server and the scheduler say to each other."""

from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import get_args

from onward_protocol.arrays import I32, I64, U8, F32Matrix, I32Matrix
from onward_protocol.codec import Codec
from onward_protocol.control import Transport
from onward_protocol.diffusion import DiffusionParams
from onward_protocol.errors import ProtocolError
from onward_protocol.experts import ExpertLoad
from onward_protocol.forward import ForwardOutput
from onward_protocol.guidance import LogitsProcessors
from onward_protocol.limits import RequestPart, RequestShape, Task, WorkerInfo, check_value
from onward_protocol.multimodal import Media, check_prompt_media
from onward_protocol.parallel import Rank
from onward_protocol.recommendation import CatalogueSearch
from onward_protocol.sampling import SamplerSettings
from onward_protocol.selection import LogitQuery


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    server_address: str
    worker_addresses: tuple[str, ...]
    """By rank."""
    transport: Transport
    layout: Rank = field(default_factory=Rank)
    """What all the ranks have in common."""


@dataclass(frozen=True, slots=True)
class Submit:
    """Start a request. Its rows come back in order, each exactly once.

    With `sampling`, they are one row per prompt token after `first_row`, scoring that token, and
    then one per generated token. Without, they are the logits at each position from `first_row`.
    """

    prompt: I32
    first_row: int
    """The first position whose logits matter: the prompt's last, unless the prompt is scored."""
    sampling: SamplerSettings | None = None
    logits_processors: LogitsProcessors | None = None
    query: LogitQuery | None = None
    search: CatalogueSearch | None = None
    diffusion: DiffusionParams | None = None
    media: tuple[Media, ...] = ()
    """In order."""
    position_offsets: I32Matrix | None = None
    """As in `ForwardInput`, from the first token on. The last row serves all later tokens."""
    second_text: int = 0
    """The position at which the second text of a pair begins."""

    # The server's engine fills in the rest.
    request_id: int = 0
    tenant: str = ""
    """Tenants take turns."""
    priority: int = 0
    """Within a tenant, the lowest goes first."""
    cache_scope: str = ""
    """Only requests with the same scope share cached prefixes."""
    data_rank: int = 0
    """Of those that this scheduler leads."""

    @property
    def parts(self) -> list[RequestPart]:
        values = (getattr(self, field.name) for field in fields(self))
        return [value for value in values if isinstance(value, RequestPart)]

    @property
    def nbytes(self) -> int:
        arrays = (self.prompt, self.position_offsets, *self.media, *self.parts)
        return sum(array.nbytes for array in arrays if array is not None)

    def check(self, limits: WorkerInfo) -> None:
        """Raises ProtocolError if it would make the worker refuse a whole batch."""
        prompt, last = self.prompt, len(self.prompt) - 1
        if not len(prompt):
            raise ProtocolError("the prompt is empty")
        for token in (prompt.min(), prompt.max()):
            check_value("a prompt token", int(token), 0, limits.vocab_size - 1)
        check_value("the prompt's length", len(prompt), 1, limits.max_model_len)
        check_value("first_row", self.first_row, 0, last)
        check_value("second_text", self.second_text, 0, last)
        parts, prompt_rows = self.parts, len(prompt) - self.first_row
        shape = RequestShape(len(prompt), prompt_rows, len(parts), self.sampling is None)
        if limits.task not in self._tasks(shape):
            raise ProtocolError(f"the request is not for a model that gives {limits.task}")
        if self.media or self.position_offsets is not None:
            check_prompt_media(self.media, self.position_offsets, len(prompt), limits)
        for part in parts:
            part.check(shape, limits)

    def _tasks(self, shape: RequestShape) -> list[Task]:
        """Those of the models that could answer it."""
        if self.diffusion or self.search:
            return [Task.DIFFUSION if self.diffusion else Task.RECOMMEND]
        if shape.num_parts or shape.prompt_rows > 1:
            return [Task.GENERATE]
        return [Task.GENERATE, Task.POOL]


@dataclass(frozen=True, slots=True)
class Cancel:
    request_id: int


class Finish(IntEnum):
    RUNNING = 0
    STOP = 1
    """The request's last row is one of its stop tokens."""
    LENGTH = 2


@dataclass(frozen=True, slots=True)
class PrefillStart:
    """The next step prefills these prompts. A request's first position is how much was cached."""

    request_ids: I64
    positions: I32


@dataclass(frozen=True, slots=True)
class Progress:
    """One step's results. Entry `i` owns the next `row_counts[i]` rows of `output`.

    Rows may arrive for a request that has already ended; the server drops them.
    """

    request_ids: I64
    row_counts: I32
    finish: U8
    output: ForwardOutput


@dataclass(frozen=True, slots=True)
class RequestFailure:
    request_id: int
    reason: str
    request_at_fault: bool = False


@dataclass(frozen=True, slots=True)
class SchedulerStats:
    """The first three are current values; the rest count from the scheduler's start."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    steps: int = 0
    preemptions: int = 0
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


STAGES = ("schedule", "transport", "draft", "guide", "model", "complete")


@dataclass(frozen=True, slots=True)
class StageTimes:
    seconds: F32Matrix
    """A row for each step since the last such message, and a column for each of STAGES."""


TO_SCHEDULER = Codec[Submit | Cancel](Submit, Cancel)
FromScheduler = (
    WorkerInfo | PrefillStart | Progress | RequestFailure | SchedulerStats | StageTimes | ExpertLoad
)
FROM_SCHEDULER = Codec[FromScheduler](*get_args(FromScheduler))
