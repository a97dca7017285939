"""What a worker is started with, and what it says besides `ForwardOutput`."""

from dataclasses import dataclass, field
from enum import StrEnum

from onward_protocol.codec import Codec
from onward_protocol.forward import ForwardInput, ForwardOutput
from onward_protocol.limits import Pins, WorkerInfo
from onward_protocol.parallel import Rank


class Transport(StrEnum):
    SHM = "shm"
    MSGPACK = "msgpack"


class Quantization(StrEnum):
    INT8 = "int8"
    INT4 = "int4"
    FP8 = "fp8"


class LoadFormat(StrEnum):
    AUTO = "auto"
    DUMMY = "dummy"
    """Random weights, of the shapes that config.json gives."""


class RunnerKind(StrEnum):
    AUTO = "auto"
    GENERATE = "generate"
    POOLING = "pooling"
    """Answers each text with a vector."""


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    """None leaves the choice to the worker, which knows the model and the device."""

    model: str
    address: str
    revision: str | None = None
    pins: Pins = field(default_factory=Pins)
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
    weight_cache_bytes: int = 64 * 10**9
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
class BatchFailure:
    batch_id: int | None
    """None when the message could not be read."""
    reason: str


TO_WORKER = Codec[Hello | ForwardInput](Hello, ForwardInput)
FROM_WORKER = Codec[WorkerInfo | ForwardOutput | BatchFailure](
    WorkerInfo, ForwardOutput, BatchFailure
)
