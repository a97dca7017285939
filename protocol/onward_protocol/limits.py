"""What a worker can take, and the checks that hold batches and requests to it.

Each group of a batch and each part of a request checks itself, in the file that defines it. It is
given the shape of its message and not the message, so nothing here imports one.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from numpy.typing import NDArray

from onward_protocol.arrays import I32, ceil_div
from onward_protocol.errors import ProtocolError

MAX_DENOISING_STEPS = 1000
MAX_SIDE = 4096
MAX_AREA = 2048 * 2048
TOKEN_PIXELS = 16 * 16


class Task(StrEnum):
    """What a worker answers with. Each has a runner of its own."""

    GENERATE = "text and logits"
    POOL = "vectors or scores"
    RECOMMEND = "recommendations"
    DIFFUSION = "images"


@dataclass(frozen=True, slots=True)
class Pins:
    """Where a worker found its models, as `ModelFiles.pin`, so that others can look there too."""

    model: str | None = None
    draft_model: str | None = None


@dataclass(frozen=True, slots=True)
class FileDigest:
    name: str
    """For messages, and the same on every node."""
    digest: str


@dataclass(frozen=True, slots=True)
class BatchingLimits:
    """How a worker's sequences may be split into steps."""

    caches_prefixes: bool = True
    whole_prompts_up_to: int | None = None
    """If set, prefill is not chunked, and a step's prompts have at most this many tokens."""
    longest_chunk: int = 2**31 - 1
    batches_in_flight: int = 2
    """With two, the next waits at the worker, which so never waits for the scheduler."""


@dataclass(frozen=True, slots=True)
class NamedPrompt:
    """What a model expects before each text of some kind, such as "query: "."""

    name: str
    text: str


@dataclass(frozen=True, slots=True)
class TextPreprocessing:
    """How a model's authors prepared its texts."""

    lower_case: bool = False
    prompts: tuple[NamedPrompt, ...] = ()
    default_prompt: str = ""
    skips_prompt: bool = False
    """Whether a prompt's tokens are left out of the pool. The text after it is the second text."""


@dataclass(frozen=True, slots=True)
class Pooling:
    """Each sequence is prefilled whole, in one logits-only step. Its one row is its vector."""

    size: int
    scores_pairs: bool = False
    """A cross-encoder reads a query with a document, and its vector is their one score."""
    text: TextPreprocessing = TextPreprocessing()


@dataclass(frozen=True, slots=True)
class Recommender:
    """A worker that answers each prompt with items."""

    items: int


@dataclass(frozen=True, slots=True)
class DiffusionInfo:
    """A worker that runs a diffusion pipeline."""

    pipeline: str
    prompt_tokens: int
    """The most that its text encoder takes."""
    size_multiple: int
    default_side: int
    default_steps: int
    default_guidance: float
    """0 if it takes none."""
    guidance_is_cfg: bool = False
    """If not, guidance is an input of the network."""
    resizes: bool = False
    """Whether it always generates the default area, and then resizes."""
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
class WorkerInfo:
    """The limits that every batch must keep."""

    vocab_size: int
    max_model_len: int
    block_size: int
    num_blocks: int
    """Including the padding block."""
    resident_blocks: int
    """Once this many have been touched, cached prefixes are evicted before any more are."""
    max_num_seqs: int
    max_num_batched_tokens: int
    max_logit_rows: int
    max_drafts: int = 0
    """Per sequence and step. Unless 0, sampled batches should carry the speculation group."""
    longest_step: float = 600.0
    """A step that takes more seconds than this will never end."""
    hidden_size: int = 0
    """The length of an input embedding."""
    takes_images: bool = False
    has_experts: bool = False
    needs_next_tokens: bool = False
    """Whether MTP layers run in every step of the model."""
    num_states: int = 0
    """Of a model with recurrent layers: the padding state, one per slot, then those to save in."""
    batching: BatchingLimits = BatchingLimits()
    pooling: Pooling | None = None
    recommender: Recommender | None = None
    diffusion: DiffusionInfo | None = None
    pins: Pins = Pins()
    files: tuple[FileDigest, ...] = ()
    """Of all that the worker has read. Workers that serve together must agree in them."""

    @property
    def context(self) -> int:
        """In tokens of text, for users. A diffusion model's `max_model_len` counts steps."""
        return self.diffusion.prompt_tokens if self.diffusion else self.max_model_len

    @property
    def task(self) -> Task:
        kinds = {
            Task.POOL: self.pooling,
            Task.RECOMMEND: self.recommender,
            Task.DIFFUSION: self.diffusion,
        }
        return next((task for task, kind in kinds.items() if kind), Task.GENERATE)


class BatchShape(NamedTuple):
    """What a group may rely on: these lengths are consistent and within limits."""

    num_sequences: int
    num_tokens: int
    num_rows: int
    max_query_len: int
    query_lens: I32
    cached_lens: I32
    logit_rows: I32
    logits_only: bool


class BatchGroup:
    """An optional field of `ForwardInput`."""

    __slots__ = ()

    def check(self, batch: BatchShape, limits: WorkerInfo) -> None:
        """Raises ProtocolError, naming the field at fault."""
        raise NotImplementedError


class RequestShape(NamedTuple):
    prompt_len: int
    prompt_rows: int
    """How many of the prompt's last positions need logits."""
    num_parts: int
    logits_only: bool


class RequestPart:
    """An optional field of `Submit`."""

    __slots__ = ()

    def check(self, request: RequestShape, limits: WorkerInfo) -> None:
        """Raises ProtocolError if it would make the worker refuse a whole batch."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        """What a batch must carry when the request is new to its slot."""
        return 0

    @property
    def row_cost(self) -> int:
        """How much of a step's budget of rows each of the request's rows takes."""
        return 1


def check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ProtocolError(f"the batch has {count} {what}; this worker's limit is {limit}")


def check_value(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise ProtocolError(f"{name} is {value}, outside {low} to {high}")


def check_range(name: str, values: NDArray[Any], length: int, low: float, high: float) -> None:
    if len(values) != length:
        raise ProtocolError(f"{name} has {len(values)} entries instead of {length}")
    if values.size:
        # On short arrays argmin is several times faster than min. Both find a NaN.
        for value in (values.item(values.argmin()), values.item(values.argmax())):
            if not low <= value <= high:
                raise ProtocolError(f"{name} holds {value}, outside {low} to {high}")
