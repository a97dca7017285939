"""Each vendor's torch is imitated by the marks that its builds carry."""

import sys
from importlib import metadata

import pytest
import torch

from onward_protocol import OnwardError
from onward_worker.kernels import dispatch, ops, platforms

KNOWN = ["cpu", "cuda", "rocm", "dcu", "iluvatar", "maca", "gcu", "hpu", "mlu", "ascend"]
VENDOR = """
import os, types, torch
torch.{device_type} = types.SimpleNamespace(is_available=lambda: int(os.environ["VENDOR_CARDS"]))
"""


@pytest.fixture
def gpu_present(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", None)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def no_triton(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("onward_worker.kernels.triton")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)


def test_an_unknown_platform_gets_the_list_of_known_ones():
    with pytest.raises(OnwardError, match="unknown device 'tpu'") as error:
        platforms.detect("tpu")
    assert set(KNOWN) <= set(str(error.value).replace(",", "").split())


@pytest.mark.parametrize("name", KNOWN[1:])
def test_an_absent_device_is_named(no_gpu, name):
    with pytest.raises(OnwardError, match=f"no {name} device"):
        platforms.detect(name)
    assert platforms.detect().name == "cpu"


@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("cuda", []),
        ("rocm", [(torch.version, "hip", "6.4")]),
        ("dcu", [(torch.version, "hip", "6.3"), (metadata, "version", lambda _: "2.5+das.dtk25")]),
        ("iluvatar", [(torch, "corex", True)]),
        ("maca", [(torch.version, "maca", "3.8")]),
    ],
)
def test_vendors_that_report_cuda_are_told_apart(
    gpu_present, no_triton, monkeypatch, capsys, name, marks
):
    for mark in marks:
        monkeypatch.setattr(*mark, raising=False)
    platform = platforms.detect()
    assert (platform.name, platform.runtime) == (name, torch.cuda)
    dispatch.use_platform(platform)
    # Only NVIDIA's and AMD's builds can run Triton's kernels, so only they may reach for them.
    assert all(op.kernel is op.portable for op in dispatch.OPERATIONS.values())
    missed = capsys.readouterr().err.count("without the kernels in onward_worker.kernels.triton")
    assert missed == (name in ("cuda", "rocm"))


@pytest.mark.parametrize(
    ("name", "device_type", "package"),
    [
        ("ascend", "npu", "torch_npu"),
        ("mlu", "mlu", "torch_mlu"),
        ("gcu", "gcu", "torch_gcu"),
        ("hpu", "hpu", "habana_frameworks/torch"),
    ],
)
def test_a_vendors_package_is_found(no_gpu, monkeypatch, tmp_path, name, device_type, package):
    """torch knows the device type only once the package has been imported."""
    (tmp_path / package).mkdir(parents=True)
    (tmp_path / package / "__init__.py").write_text(VENDOR.format(device_type=device_type))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch, device_type, None, raising=False)
    monkeypatch.setattr(torch, "get_device_module", lambda kind: getattr(torch, kind))
    try:
        for cards, expected in (("0", "cpu"), ("1", name)):
            monkeypatch.setenv("VENDOR_CARDS", cards)
            assert platforms.detect().name == expected
    finally:
        for module in (package.replace("/", "."), package.partition("/")[0]):
            sys.modules.pop(module, None)


def test_a_broken_vendor_package_is_reported_and_passed_over(no_gpu, monkeypatch, tmp_path, capsys):
    (tmp_path / "torch_npu.py").write_text("raise OSError('libhccl.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    assert platforms.detect().name == "cpu"
    assert "without the ascend platform: OSError: libhccl.so" in capsys.readouterr().err


def test_a_gpu_without_triton_runs_the_portable_operations(gpu_present, no_triton, capsys):
    dispatch.use_platform(platforms.detect())
    assert all(op.kernel is op.portable for op in dispatch.OPERATIONS.values())
    assert capsys.readouterr().err.count("without the kernels in onward_worker.kernels.triton") == 1
    dispatch.use_platform(platforms.detect(), deterministic=True)
    with pytest.raises(OnwardError, match="--deterministic"):
        ops.swiglu(torch.ones(1, 2))
