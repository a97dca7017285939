"""The doctor's checks of quantized weights, at sizes that the interpreter can afford."""

import pytest
import torch

from onward_worker.doctor import peaks, quantized_checks, report
from onward_worker.doctor.harness import RandomOperands
from tests.worker.triton.device import ON_GPU
from tests.worker.triton.test_generation import INTERPRETED

pytestmark = [
    pytest.mark.triton,
    pytest.mark.slow,
    pytest.mark.skipif(ON_GPU, reason="`make gpu` runs the doctor itself"),
]


@pytest.mark.parametrize("check", quantized_checks.QUANTIZED_CHECKS, ids=lambda check: check.name)
def test_the_kernels_pass(check, monkeypatch):
    monkeypatch.setattr(quantized_checks, "_BATCHES", (3,))
    monkeypatch.setattr(peaks, "seconds", lambda *_: 1.0)
    operands = [RandomOperands(torch.device("cpu"), d) for d in (torch.float32, torch.float16)]
    for given in operands:
        given.sizes = given.sizes._replace(tokens=4, sequences=4, width=256, inner=64)
    assert report._passes(check, operands, INTERPRETED, False, peaks.Peaks(1, 1))
