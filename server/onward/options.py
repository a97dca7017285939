"""How a model is loaded: the commands' flags, which are also the keywords of `LLM`."""

import logging
import os
import re
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any

from typer import Argument, Option

from onward.replicas.replica import ReplicaConfig
from onward.structured.formats import TOOL_FORMATS
from onward_protocol.control import LoadFormat, Quantization, RunnerKind, Transport, WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.forward import MAX_DRAFTS
from onward_protocol.parallel import Rank

_DEFAULT = WorkerConfig(model="", address="")
_COUNTS = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes")
_PATHS = ("model", "draft_model", "chat_template", "catalogue")
_MAX_RANKS = 1024
_DRAFT_LENGTHS = {"auto": None, "off": 0} | {str(n): n for n in range(1, MAX_DRAFTS + 1)}
_CHECKPOINT_METHODS = re.compile(
    r"(auto_)?(awq|gptq)(_marlin)?|auto-round|compressed-tensors|gguf|modelopt(_fp4)?|mxfp4"
)
"""What vLLM's --quantization also takes, and model cards tell people to pass."""
_log = logging.getLogger("onward")

Device = Annotated[str, Option(help="auto, or a platform: cpu, cuda, rocm and others.")]
Dtype = Annotated[str, Option(help="auto, float32, bfloat16 or float16.")]
Deterministic = Annotated[
    bool, Option("--deterministic", help="On a GPU too, answers do not change with load.")
]


def _count(description: str) -> Any:
    return Option(help=description, metavar="N")


def _read_quantization(name: str | None) -> Quantization | None:
    if name is None:
        return None
    if _CHECKPOINT_METHODS.fullmatch(name.lower()):
        _log.warning("Ignoring --quantization %s: a checkpoint states its own format", name)
        return None
    try:
        return Quantization(name.lower())
    except ValueError:
        choices = ", ".join(Quantization)
        raise OnwardError(f"--quantization: {name} is not one of {choices}") from None


@dataclass(frozen=True)
class WorkerOptions:
    """Named after `WorkerConfig`'s fields."""

    model: Annotated[
        str, Argument(help="A Hugging Face Hub name, a folder, a GGUF file, or NAME:Q4_K_M.")
    ]
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None
    runner: Annotated[RunnerKind, Option(help="pooling serves embeddings instead of text.")] = (
        _DEFAULT.runner
    )
    catalogue: Annotated[
        str | None, Option(help="Recommend these items instead of generating text.", metavar="FILE")
    ] = None
    device: Device = _DEFAULT.device
    dtype: Dtype = _DEFAULT.dtype
    quantization: Annotated[
        str | None, Option(help="Round the weights at load: int8, int4, or fp8 on a GPU.")
    ] = None
    max_model_len: Annotated[int | None, _count("Tokens in a prompt and its output.")] = None
    max_num_seqs: Annotated[int, _count("Sequences in one step.")] = _DEFAULT.max_num_seqs
    max_num_batched_tokens: Annotated[int | None, _count("Tokens in one step.")] = None
    kv_cache_memory_bytes: Annotated[int | None, _count("Size of the KV cache.")] = None
    weight_cache_bytes: Annotated[int, _count("Disk for packed weights. 0 keeps none.")] = (
        _DEFAULT.weight_cache_bytes
    )
    gpu_memory_utilization: Annotated[float, Option(help="The share of a GPU's memory to use.")] = (
        _DEFAULT.gpu_memory_utilization
    )
    load_format: Annotated[LoadFormat, Option(help="dummy draws random weights, for timing.")] = (
        _DEFAULT.load_format
    )
    deterministic: Deterministic = False
    enforce_eager: Annotated[
        bool, Option("--enforce-eager", help="Launch each kernel from Python, with no graphs.")
    ] = False
    exact_graph_sizes: Annotated[
        bool, Option("--exact-graph-sizes", help="A graph for every decode size: no padding.")
    ] = False

    def __post_init__(self) -> None:
        for name in _PATHS:  # No shell has expanded one in Python, or after --flag=.
            if path := getattr(self, name, None):
                object.__setattr__(self, name, os.path.expanduser(path))  # noqa: PTH111
        object.__setattr__(self, "quantization", _read_quantization(self.quantization))
        for name in _COUNTS:
            if (count := getattr(self, name)) is not None and not 0 < count < 2**62:
                fault = "not positive" if count < 1 else "too large"
                raise OnwardError(f"--{name.replace('_', '-')}: {count} is {fault}")
        if not 0 <= self.weight_cache_bytes < 2**62:
            raise OnwardError("--weight-cache-bytes is negative or too large")
        if not 0 < (share := self.gpu_memory_utilization) <= 1:
            raise OnwardError(f"--gpu-memory-utilization: {share} is not above 0 and at most 1")

    def worker_config(self) -> WorkerConfig:
        return replace(_DEFAULT, **{f.name: getattr(self, f.name) for f in fields(WorkerOptions)})


@dataclass(frozen=True)
class ModelOptions(WorkerOptions):
    served_model_name: Annotated[str | None, Option(help="The model's name in requests.")] = None
    chat_template: Annotated[str | None, Option(help="A Jinja template, or its file.")] = None
    tool_call_parser: Annotated[
        str | None,
        Option(help=f"{', '.join(TOOL_FORMATS)}. By default, what the chat template shows."),
    ] = None
    tensor_parallel_size: Annotated[int, _count("Workers that divide each layer.")] = 1
    data_parallel_size: Annotated[int, _count("Replicas, each with requests of its own.")] = 1
    enable_expert_parallel: Annotated[
        bool, Option("--enable-expert-parallel", help="Spread whole experts over all workers.")
    ] = False
    enable_eplb: Annotated[
        bool, Option("--enable-eplb", help="Move and copy busy experts while serving.")
    ] = False
    num_redundant_experts: Annotated[int, _count("Slots in each layer for those copies.")] = 0
    ray_address: Annotated[
        str | None, Option(help="Place the processes on this Ray cluster.", metavar="HOST:PORT")
    ] = None
    transport: Annotated[Transport, Option(help="How batches reach the worker.")] = Transport.SHM
    enable_prefix_caching: Annotated[bool, Option(help="Reuse work on shared prefixes.")] = True
    speculate: Annotated[
        str, Option(help="auto, off, or a fixed number of draft tokens.", metavar="MODE")
    ] = "auto"
    draft_model: Annotated[str | None, Option(help="A small model that drafts tokens.")] = None
    allowed_media_domains: Annotated[
        list[str] | None, Option(help="A host that images may be fetched from. Repeat for more.")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("tensor_parallel_size", "data_parallel_size"):
            if not 0 < (size := getattr(self, name)) <= _MAX_RANKS:
                raise OnwardError(f"--{name.replace('_', '-')}: {size} is not 1 to {_MAX_RANKS}")
        if self.enable_eplb and not self.enable_expert_parallel:
            raise OnwardError("--enable-eplb needs --enable-expert-parallel")
        if self.num_redundant_experts < 0 or (self.num_redundant_experts and not self.enable_eplb):
            raise OnwardError("--num-redundant-experts needs --enable-eplb, and cannot be negative")
        if (mode := self.speculate) not in _DRAFT_LENGTHS:
            raise OnwardError(f"--speculate takes auto, off or 1 to {MAX_DRAFTS}, not {mode}")
        if (parser := self.tool_call_parser) not in (None, *TOOL_FORMATS):
            raise OnwardError(f"--tool-call-parser takes {', '.join(TOOL_FORMATS)}, not {parser}")
        if self.draft_model and mode == "off":
            raise OnwardError("--draft-model has no use with --speculate off")

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    def replica_config(self) -> ReplicaConfig:
        length = _DRAFT_LENGTHS[self.speculate]
        worker = replace(self.worker_config(), draft_length=length, draft_model=self.draft_model)
        # Data ranks that share experts step together, and so are one replica.
        data_size = self.data_parallel_size if self.enable_expert_parallel else 1
        rank = Rank(
            tensor_size=self.tensor_parallel_size,
            data_size=data_size,
            expert_parallel=self.enable_expert_parallel,
            balances_experts=self.enable_eplb,
            redundant_experts=self.num_redundant_experts,
        )
        count, worker = self.data_parallel_size // data_size, replace(worker, rank=rank)
        return ReplicaConfig(worker, self.transport, count=count, ray_address=self.ray_address)
