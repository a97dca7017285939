import re
import subprocess

import pytest

from onward_worker.doctor.checks import CHECKS
from onward_worker.kernels.cpu.isa import ISA
from onward_worker.kernels.dispatch import OPERATIONS
from tests.launch import ONWARD


def doctor(*flags):
    result = subprocess.run([ONWARD, "doctor", *flags], capture_output=True, text=True)
    verdicts = dict(re.findall(r"^(.+?)  .*\b(ok|MISMATCH|FAILED)\b", result.stdout, re.MULTILINE))
    return result, verdicts


def test_every_operation_has_a_check():
    assert {name for check in CHECKS for name in check.operations} == set(OPERATIONS)


@pytest.mark.slow
def test_the_cpu_kernels_pass():
    result, verdicts = doctor("--device", "cpu")
    assert result.returncode == 0, result.stdout + result.stderr
    assert verdicts == {check.name: "ok" for check in CHECKS}
    for fact in (
        ISA.name,
        "gloo",
        r"linear +onward_worker\.kernels\.cpu",
        r"Bandwidth +[\d.,]+ GB",
    ):
        assert re.search(fact, result.stdout)


@pytest.mark.slow
def test_wrong_kernels_are_named_and_fail_the_command(toy):
    result, verdicts = doctor("--device", "toy-miswired", "--dtype", "float32")
    assert result.returncode != 0
    wrong = {"rebuild_padding": "MISMATCH", "embed": "FAILED"}
    assert verdicts == {check.name: "ok" for check in CHECKS} | wrong
    assert re.search(r"rebuild_padding +toy_vendor\.miswired", result.stdout)
    assert result.stderr.endswith("look at rebuild_padding, embed\n")
