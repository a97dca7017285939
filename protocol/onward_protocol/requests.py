"""What the server and the scheduler say to each other."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import get_args

from onward_protocol.arrays import I32, I64, U8, F32Matrix, I32Matrix, U8Image
from onward_protocol.codec import Codec
from onward_protocol.control import Transport, WorkerInfo
from onward_protocol.forward import NO_LOGPROBS, ForwardOutput
from onward_protocol.guidance import Rules
from onward_protocol.parallel import Rank


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    server_address: str
    worker_addresses: tuple[str, ...]
    """By rank."""
    transport: Transport
    layout: Rank = field(default_factory=Rank)
    """What all the ranks have in common."""


@dataclass(frozen=True, slots=True)
class SamplingParams:
    max_tokens: int
    seed: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    num_logprobs: int = NO_LOGPROBS
    stop_token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class LogitQuery:
    """Asks for part of each row of logits, and its log-sum-exp, instead of the whole."""

    top_k: int
    picks: I32Matrix
    """Tokens whose logits are wanted: at least a row for each, the last for the prompt's last."""


@dataclass(frozen=True, slots=True)
class Media:
    """One encoder input, or ready embeddings, in place of `length` tokens of a prompt."""

    offset: int
    length: int
    digest: str
    """SHA-256 of its shape and content, which stands for it in caches."""
    pixels: U8Image | None = None
    embeddings: F32Matrix | None = None


@dataclass(frozen=True, slots=True)
class Submit:
    """Start a request. Its rows come back in order, each exactly once.

    With `sampling`, they are one row per prompt token after `first_row`, scoring that token, and
    then one per generated token. Without, they are the logits at each position from `first_row`.
    """

    request_id: int
    prompt: I32
    first_row: int
    """The first position whose logits matter: the prompt's last, unless the prompt is scored."""
    sampling: SamplingParams | None
    rules: Rules | None = None
    query: LogitQuery | None = None
    tenant: str = ""
    """Tenants take turns."""
    priority: int = 0
    """Within a tenant, the lowest goes first."""
    cache_scope: str = ""
    """Only requests with the same scope share cached prefixes."""
    media: tuple[Media, ...] = ()
    """In order."""
    position_offsets: I32Matrix | None = None
    """As in `ForwardInput`, from the first token on. The last row serves all later tokens."""
    second_text: int = 0
    """The position at which the second text of a pair begins."""
    data_rank: int = 0
    """Of those that this scheduler leads."""


@dataclass(frozen=True, slots=True)
class Cancel:
    request_id: int


class Finish(IntEnum):
    RUNNING = 0
    STOP = 1
    """The request's last row is one of its stop tokens."""
    LENGTH = 2


@dataclass(frozen=True, slots=True)
class Reading:
    """The next step reads these prompts. A request's first position is how much was cached."""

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


@dataclass(frozen=True, slots=True)
class ExpertLoad:
    """Since the last such message."""

    tokens: I32Matrix
    """By layer and expert."""
    rank_tokens: I32Matrix | None = None
    """By layer and rank, if the ranks hold whole experts."""
    moves: int = 0
    """Places that were given another expert."""


STAGES = ("schedule", "transport", "draft", "guide", "model", "complete")


@dataclass(frozen=True, slots=True)
class StageTimes:
    seconds: F32Matrix
    """A row for each step since the last such message, and a column for each of STAGES."""


TO_SCHEDULER = Codec[Submit | Cancel](Submit, Cancel)
FromScheduler = (
    WorkerInfo | Reading | Progress | RequestFailure | SchedulerStats | StageTimes | ExpertLoad
)
FROM_SCHEDULER = Codec[FromScheduler](*get_args(FromScheduler))
