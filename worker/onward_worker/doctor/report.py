"""Runs the checks and prints what they find."""

import torch
from torch import Tensor

from onward_protocol.control import DoctorConfig
from onward_protocol.errors import OnwardError
from onward_worker import host
from onward_worker.doctor import peaks
from onward_worker.doctor.checks import CHECKS
from onward_worker.doctor.harness import Check, RandomOperands
from onward_worker.kernels import dispatch, platforms
from onward_worker.kernels.platforms import Platform
from onward_worker.loader.model_loader import choose_dtype

_ROW = "{:<20}{:>9}{:>9}{:>10}{:>9}{:>10}{:>10}  {}"


@torch.inference_mode()
def examine(config: DoctorConfig) -> None:
    """Raises OnwardError, once everything is printed, if a kernel disagrees with the reference."""
    torch.set_num_threads(host.thread_count())
    platform, dtype = platforms.detect(config.device), choose_dtype(config.dtype)
    dispatch.use_platform(platform, config.deterministic)
    kernels = {name: op.kernel for name, op in dispatch.OPERATIONS.items()}
    _print_pairs(_describe(platform, dtype))
    _print_pairs(
        {
            name: "portable" if kernel is dispatch.OPERATIONS[name].portable else kernel.__module__
            for name, kernel in kernels.items()
        }
    )
    limits = peaks.measure(platform, dtype)
    bandwidth, arithmetic = (f"{rate / 1e9:,.1f}" for rate in limits)
    _print_pairs({"Bandwidth": f"{bandwidth} GB/s", "Arithmetic": f"{arithmetic} GFLOP/s"})

    inputs = [
        RandomOperands(torch.device(platform.device_type), kind) for kind in (torch.float32, dtype)
    ]
    print(_ROW.format("Check", "Error", "Allowed", "µs", "GB/s", "GFLOP/s", "Of limit", "Result"))
    wrong = [c for c in CHECKS if not _passes(c, inputs, platform, config.deterministic, limits)]
    if wrong:
        names = dict.fromkeys(name for check in wrong for name in check.operations)
        raise OnwardError(f"a mismatch with the reference; look at {', '.join(names)}")


def _describe(platform: Platform, dtype: torch.dtype) -> dict[str, str]:
    facts = {"Platform": platform.name, "Device": platform.device_type}
    if platform.uses_numba:
        from onward_worker.kernels.cpu.isa import ISA, TARGET

        facts["Device"] = f"{TARGET[1]}, {host.thread_count()} threads"
        facts["Instruction set"] = ISA.name
    elif hasattr(platform.runtime, "get_device_name"):
        facts["Device"] = platform.runtime.get_device_name()
    return facts | {
        "Steps": platform.graph_class or ("recorded" if platform.recorded else "eager"),
        "Collectives": platform.collectives,
        "torch": f"{torch.__version__}, {str(dtype).removeprefix('torch.')}",
    }


def _passes(
    check: Check,
    inputs: list[RandomOperands],
    platform: Platform,
    deterministic: bool,
    limits: peaks.Peaks,
) -> bool:
    """Prints the check's row."""
    exact, given = inputs
    try:
        dispatch.use_platform(platforms.detect("portable"))
        torch.manual_seed(0)
        expected, _ = check.run(exact)
        dispatch.use_platform(platform, deterministic)
        torch.manual_seed(0)
        result, work = check.run(given)
        error, seconds = _error(result, expected), peaks.seconds(work.run, platform)
    except Exception as fault:
        print(f"{check.name:<20}FAILED: {type(fault).__name__}:", *str(fault).split())
        return False
    allowed = check.tolerance
    if allowed is None:
        allowed = 1e-4 if given.dtype == torch.float32 else 2e-2
    figures = (
        f"{error:.1e}",
        f"{allowed:.0e}",
        f"{seconds * 1e6:,.0f}",
        f"{work.bytes / seconds / 1e9:,.1f}",
        f"{work.operations / seconds / 1e9:,.0f}" if work.operations else "",
        f"{limits.least_seconds(work.bytes, work.operations) / seconds:.0%}",
    )
    print(_ROW.format(check.name, *figures, "ok" if error <= allowed else "MISMATCH"), flush=True)
    return error <= allowed


def _error(result: Tensor, expected: Tensor) -> float:
    """The share of integers that differ, or else the relative error of the worst row."""
    if result.shape != expected.shape:
        raise ValueError(f"its shape is {tuple(result.shape)}, not {tuple(expected.shape)}")
    if not expected.is_floating_point():
        return float((result != expected).float().mean())
    gaps, lengths = (rows.flatten(1).norm(dim=1) for rows in (result - expected, expected))
    return float((gaps / lengths.clamp(min=1e-6)).max())


def _print_pairs(pairs: dict[str, str]) -> None:
    print(*(f"{name:<20}{value}" for name, value in pairs.items()), "", sep="\n", flush=True)
