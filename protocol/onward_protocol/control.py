"""What a worker is started with, and what it says besides `ForwardOutput`."""

from dataclasses import dataclass, field
from enum import StrEnum

from onward_protocol.codec import Codec
from onward_protocol.diffusion import DiffusionInfo
from onward_protocol.forward import ForwardInput, ForwardOutput
from onward_protocol.hub.file_watch import FileDigest
from onward_protocol.parallel import Rank
from onward_protocol.pooling import Pooling
from onward_protocol.recommendation import Recommender


class Transport(StrEnum):
    SHM = "shm"
    MSGPACK = "msgpack"


class Quantization(StrEnum):
    INT8 = "int8"
    INT4 = "int4"


class LoadFormat(StrEnum):
    AUTO = "auto"
    DUMMY = "dummy"
    """Random weights, of the shapes that config.json gives."""


class RunnerKind(StrEnum):
    AUTO = "auto"
    GENERATE = "generate"
    POOLING = "pooling"
    """Answers each text with a vector."""


class Task(StrEnum):
    """What a worker answers with. Each has a runner of its own."""

    GENERATE = "text and logits"
    POOL = "vectors or scores"
    RECOMMEND = "recommendations"
    DRAW = "images"


@dataclass(frozen=True, slots=True)
class Pins:
    """Where a worker found its models, as `ModelFiles.pin`, so that others can look there too."""

    model: str | None = None
    draft_model: str | None = None


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    """None leaves the choice to the worker, which knows the model and the device."""

    model: str
    address: str
    revision: str | None = None
    pins: Pins = Pins()
    checks_tokenizer: bool = False
    """The server will need it, so a fault there should be found before the weights are fetched."""
    runner: RunnerKind = RunnerKind.AUTO
    catalogue: str | None = None
    """The file of the items to recommend."""
    catalogue_copy: str | None = None
    """If set, it is read in that file's place."""
    device: str = "auto"
    dtype: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float = 0.9
    load_format: LoadFormat = LoadFormat.AUTO
    deterministic: bool = False
    enforce_eager: bool = False
    exact_graph_sizes: bool = False
    quantization: Quantization | None = None
    draft_length: int | None = None
    """None follows measured acceptance and cost; 0 turns speculation off."""
    draft_model: str | None = None
    standalone: bool = False
    """No scheduler will split prompts, so by default one batch may fill the whole context."""
    rank: Rank = field(default_factory=Rank)


@dataclass(frozen=True, slots=True)
class DoctorConfig:
    device: str
    dtype: str
    deterministic: bool


@dataclass(frozen=True, slots=True)
class Hello:
    """Asks a worker for its `WorkerInfo`."""


@dataclass(frozen=True, slots=True)
class Stepping:
    """How a worker's sequences may be cut into steps."""

    caches_prefixes: bool = True
    whole_prompts_up_to: int | None = None
    """If set, no prompt is cut, and those that share a step have at most this many tokens."""
    longest_chunk: int = 2**31 - 1
    batches_in_flight: int = 2
    """With two, the next waits at the worker, which so never waits for the scheduler."""


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """The limits that every batch must keep."""

    vocab_size: int
    max_model_len: int
    block_size: int
    num_blocks: int
    """Including the padding block."""
    resident_blocks: int
    """Once this many have been touched, cached prefixes give way before any more are."""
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
    """Whether prediction layers read along with the model."""
    num_states: int = 0
    """Of a model with recurrent layers: the padding state, one per slot, then those to save in."""
    stepping: Stepping = Stepping()
    pooling: Pooling | None = None
    recommender: Recommender | None = None
    diffusion_info: DiffusionInfo | None = None
    pins: Pins = Pins()
    files: tuple[FileDigest, ...] = ()
    """Of all that the worker has read. Workers that serve together must agree in them."""

    @property
    def context(self) -> int:
        """In tokens of text, for users. A painter's `max_model_len` counts steps."""
        return self.diffusion_info.prompt_tokens if self.diffusion_info else self.max_model_len

    @property
    def task(self) -> Task:
        kinds = {
            Task.POOL: self.pooling,
            Task.RECOMMEND: self.recommender,
            Task.DRAW: self.diffusion_info,
        }
        return next((task for task, kind in kinds.items() if kind), Task.GENERATE)


@dataclass(frozen=True, slots=True)
class BatchFailure:
    batch_id: int | None
    """None when the message could not be read."""
    reason: str


TO_WORKER = Codec[Hello | ForwardInput](Hello, ForwardInput)
FROM_WORKER = Codec[WorkerInfo | ForwardOutput | BatchFailure](
    WorkerInfo, ForwardOutput, BatchFailure
)
