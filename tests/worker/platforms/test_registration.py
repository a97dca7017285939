"""A kernel whose name is wrong never leaves its operation on the portable version unnoticed."""

import importlib
import subprocess
import sys
from dataclasses import replace

import pytest

from onward_protocol import OnwardError
from onward_worker.kernels import dispatch, ops, platforms

REGISTER = "from onward_worker.kernels.ops import register\n"


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Returns the module's name, which no other test has used."""
    name = f"kernels_of_{tmp_path.name}"

    def write(source):
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return name

    yield write
    sys.modules.pop(name, None)


@pytest.fixture
def use_kernels(write_module):
    return lambda source: dispatch.use_platform(
        platforms.Platform("own", "cpu", lambda: True, write_module(source))
    )


def test_a_module_that_registers_provides_only_those_kernels(use_kernels):
    use_kernels(
        f"{REGISTER}"
        "def linear(x, weight): return 'own name'\n"
        "def fused(x): return 'renamed'\n"
        "def embed(table): return 'a helper'\n"
        "register(__name__, linear, swiglu=fused)"
    )
    assert (ops.linear(None, None), ops.swiglu(None)) == ("own name", "renamed")
    assert ops.embed.kernel is ops.embed.portable


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        ("swigul=lambda x: x", r"registers swigul, which is no operation; did you mean swiglu\?"),
        ("swiglu=lambda z: z", "cannot register swiglu: the operation has nothing called z"),
    ],
)
def test_a_wrong_registration_is_an_error(use_kernels, call, fault):
    use_kernels(f"{REGISTER}register(__name__, {call})")
    with pytest.raises(OnwardError, match=fault):
        ops.swiglu(None)


def test_a_wrong_name_in_our_own_table_is_an_error(monkeypatch):
    importlib.import_module("onward_worker.kernels.cpu")
    monkeypatch.delattr("onward_worker.kernels.cpu.matmul.linear")
    monkeypatch.delitem(sys.modules, "onward_worker.kernels.cpu")
    dispatch.use_platform(platforms.detect("cpu"))
    with pytest.raises(ImportError, match="cannot import name 'linear'"):
        ops.linear(None, None)


def test_a_near_miss_among_a_plug_ins_functions_is_logged(use_kernels, capsys):
    use_kernels("def atention(): ...\ndef linear(x, weight): ...\ndef linears(): ...\ndef f(): ...")
    assert ops.attention.kernel is ops.attention.portable
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith(".atention is named after no operation; did you mean attention?")


def test_every_operation_but_two_has_a_recordable_cpu_kernel():
    """The CPU's `linear` applies the gate itself, and it has no FP8."""
    dispatch.use_platform(platforms.detect("cpu"))
    others = [name for name, op in dispatch.OPERATIONS.items() if not op.is_recordable]
    assert others == ["pack_fp8", "swiglu"]


def test_a_kernel_that_replaces_the_cpus_is_not_recorded(write_module):
    other = write_module("def linear(x, weight): ...")
    dispatch.use_platform(replace(platforms.detect("cpu"), deterministic_kernels=other), True)
    assert (ops.linear.is_recordable, ops.attention.is_recordable) == (False, True)


IMPORTS = """
import sys
from onward_worker.kernels import dispatch, ops, platforms
KERNELS = ("cpu", "cpu.collectives", "triton")
for name in ("portable", "cpu"):
    dispatch.use_platform(platforms.detect(name))
    ops.linear.kernel
    print([m for m in KERNELS if f"onward_worker.kernels.{m}" in sys.modules])
"""


@pytest.mark.slow
def test_a_platform_imports_only_the_kernels_that_it_uses():
    printed = subprocess.check_output([sys.executable, "-c", IMPORTS], text=True)
    assert printed.splitlines() == ["[]", "['cpu']"]
