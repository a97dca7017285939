"""Atomic access to int64 counters, and calls to native functions."""

import time

from llvmlite import ir
from numba import types
from numba.core import cgutils

from onward_worker.kernels.cpu.isa import TARGET
from onward_worker.kernels.cpu.primitive import I32, I64, Builder, Value, primitive

MAX_ARGUMENTS = 24


@primitive(types.int64)
def read(b: Builder, counter: Value) -> Value:
    return b.load_atomic(counter, "acquire", 8)


@primitive(types.void)
def publish(b: Builder, counter: Value, value: Value) -> None:
    b.store_atomic(value, counter, "release", 8)


@primitive(types.void)
def increase(b: Builder, counter: Value, amount: Value) -> None:
    b.atomic_rmw("add", counter, amount, "acq_rel")


@primitive(types.boolean)
def exchange(b: Builder, counter: Value, expected: Value, value: Value) -> Value:
    """Store `value`, if the counter still holds `expected`."""
    return b.extract_value(b.cmpxchg(counter, expected, value, "acq_rel", "acquire"), 1)


@primitive(types.void)
def pause(b: Builder) -> None:
    if TARGET[0].startswith("x86"):
        b.intrinsic("llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.void)
def yield_core(b: Builder) -> None:
    b.intrinsic("sched_yield", I32)


@primitive(types.int64)
def now(b: Builder) -> Value:
    """The monotonic clock, in nanoseconds."""
    clock = cgutils.alloca_once(b, I64, 2)
    b.intrinsic("clock_gettime", I32, I32(time.CLOCK_MONOTONIC), clock)
    return b.add(b.mul(b.load(clock), I64(10**9)), b.load(b.gep(clock, [I64(1)])))


@primitive(types.void)
def call(b: Builder, address: Value, task: Value, rows: Value, arguments: Value) -> None:
    """Kernels take integers and pointers only, and C's convention ignores surplus arguments."""
    values = [task, rows, *(b.load(b.gep(arguments, [I64(i)])) for i in range(MAX_ARGUMENTS))]
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(values))
    b.call(b.inttoptr(address, kind.as_pointer()), values)
