"""Dispatch, recording, threads, instruction sets and the kernel cache."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from onward_worker import host
from onward_worker.kernels import cpu, ops
from onward_worker.kernels.cpu.isa import ISA, TARGET
from onward_worker.kernels.cpu.launching import Recording


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


FORK = """
import os, sys, torch
from onward_worker.kernels import dispatch, ops, platforms

assert ops.embed.resolved_in is None and "numba" not in sys.modules
dispatch.use_platform(platforms.detect("cpu"))
table, ids = torch.randn(9, 40), torch.arange(900, dtype=torch.int32) % 9
expected, table = table.numpy()[ids.numpy()], ops.pack_weight(table, None, False, torch.float32)
assert (ops.embed(table, ids).numpy() == expected).all()

resolved = []
resolve = dispatch.Operation._resolve
dispatch.Operation._resolve = lambda self: resolved.append(os.getpid()) or resolve(self)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
for _ in range(2):
    assert (ops.embed(table, ids).numpy() == expected).all()
assert resolved == ([] if child else [os.getpid()]) and ops.embed.resolved_in == os.getpid()
print("parent" if child else "child", flush=True)
"""


@pytest.mark.slow
def test_an_operation_resolves_on_first_use_and_again_after_a_fork():
    assert python("-c", FORK).split() == ["child", "parent"]


def test_swiglu_halves_a_single_argument():
    x, y = torch.randn(2, 3, 4)
    torch.testing.assert_close(ops.swiglu(torch.cat([x, y], 1)), x * x.sigmoid() * y)


def test_a_replay_reads_fresh_inputs_and_only_the_live_rows():
    x, rows = torch.zeros(300, 64), torch.tensor(0)
    weight = cpu.pack_weight(torch.randn(64, 64), None, False, torch.bfloat16)

    def step(x=x):
        for _ in range(3):
            x = cpu.linear(x, weight)
        return x

    recording = Recording(step, [(x, rows)])
    for count in (300, 1, 0, 13):
        x.normal_()
        rows.fill_(count)
        recording.result.fill_(7)
        assert torch.equal(recording.replay()[:count], step(x[:count]))
        assert (recording.result[count:] == 7).all()


@pytest.mark.parametrize("step", [lambda x: x + 1, lambda x: x.zero_(), lambda x: x.sum().item()])
def test_an_operation_that_is_not_dispatched_fails_the_recording(step):
    x = torch.zeros(4, 4)
    with pytest.raises(RuntimeError, match="not dispatched"):
        Recording(lambda: step(x), [])


MATMUL = """
import torch
from onward_worker.kernels import cpu
x = torch.arange(21 * 448).remainder(53).sub(20).float().view(21, 448)
matrix = torch.arange(200 * 448).remainder(29).sub(14).float().view(200, 448)
weight = cpu.pack_weight(matrix, None, False, torch.bfloat16)
[digest] = {hash(tuple(cpu.linear(x, weight).view(-1).tolist())) for _ in range(200)}
print(digest)
"""


@pytest.fixture(scope="module")
def matmul_digest():
    return python("-c", MATMUL, OMP_NUM_THREADS="1")


def test_the_thread_count_does_not_change_a_result(matmul_digest):
    assert python("-c", MATMUL, OMP_NUM_THREADS="7") == matmul_digest


LARGE_SCRATCH = """
import threading, torch
from onward_worker.kernels import cpu
threading.stack_size(1 << 20)
print(len(cpu.pack_weight(torch.ones(512, 28_672), None, False, torch.float32).matrix))
"""


def test_helpers_have_room_for_scratch_memory_whatever_the_default_stack():
    assert python("-c", LARGE_SCRATCH, OMP_NUM_THREADS="2") == "16"


STORE = """
import torch
from onward_worker.kernels import cpu
table = torch.zeros(3, dtype=torch.int32)
cpu.store_tokens(table, *torch.tensor([[2], [7]], dtype=torch.int32))
print(table.tolist())
"""


@pytest.mark.slow
def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path):
    expected = "[0, 0, 7]"
    assert python("-c", STORE, XDG_CACHE_HOME=str(tmp_path)) == expected
    files = list(tmp_path.glob("onward/kernels/*"))
    assert files
    for file in files:
        content = bytearray(file.read_bytes())
        content[200:900] = bytes(700)  # Machine code.
        file.write_bytes(content)
    assert python("-c", STORE, XDG_CACHE_HOME=str(tmp_path)) == expected
    assert python("-c", STORE, XDG_CACHE_HOME=str(files[0] / "not a folder")) == expected


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="masks x86 features")
@pytest.mark.parametrize(
    ("name", "processor", "features"),
    [
        ("AVX-512 VNNI", "icelake-server", "+avx512f,+avx512bw,+avx512vnni"),
        ("AVX-512", "skylake-avx512", "+avx512f,+avx512bw"),
        ("AVX2", "znver3", "+avx2,+fma"),
        ("SSE2", "x86-64", "+sse2"),
        ("portable vectors", "x86-64", "+cmov"),
    ],
    ids=["vnni", "avx512", "avx2", "sse2", "portable"],
)
def test_narrower_instruction_sets(name, processor, features, matmul_digest):
    if not set(features.split(",")) <= set(TARGET[2].split(",")):
        pytest.skip(f"this processor lacks {name}")
    if name == ISA.name:
        pytest.skip(f"every other test runs on {name}")
    masked = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    tests = [str(Path(__file__).with_name(f"test_cpu_{kind}.py")) for kind in ("kernels", "codes")]
    chosen = "overflow or (test_attention and dtype1) or outliers"
    script = MATMUL + "import sys, pytest; from onward_worker.kernels.cpu.isa import ISA\n"
    script += (
        f"assert ISA.name == {name!r}; sys.exit(pytest.main(['-q', *{tests}, '-k', {chosen!r}]))"
    )
    digest, *_, summary = python("-c", script, **masked).splitlines()
    assert digest == matmul_digest
    assert " passed" in summary


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/a/b",
            {
                "a/cpu.max": "50000 100000",
                "a/b/cpu.max": "max 100000",
                "a/memory.max": "1000",
                "a/memory.stat": "anon 300\nfile 500",
            },
        ),
        (
            "2:cpu:/a\n1:memory:/a",
            {
                "cpu/a/cpu.cfs_quota_us": "100000",
                "cpu/a/cpu.cfs_period_us": "100000",
                "memory/a/memory.limit_in_bytes": "1000",
                "memory/a/memory.stat": "total_rss 300",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_threads_and_memory_follow_the_cgroup(tmp_path, monkeypatch, membership, files):
    for name, content in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert (host.thread_count(), host.available_memory()) == (1, 700)
