import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = [pytest.mark.triton, pytest.mark.slow]

# An A100 has more than this, but code for sm_80 also runs on smaller cards.
SHARED_MEMORY = {"sm_80": 99 * 1024, "sm_89": 99 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}

each_target = pytest.mark.parametrize("target", SHARED_MEMORY)


@pytest.fixture(scope="module")
def compiled(pytestconfig):
    def compile_for(target):
        output = subprocess.check_output(
            [sys.executable, "-m", "tests.worker.triton.compile_kernels", target],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"TRITON_INTERPRET": "0"},
        )
        return json.loads(output)

    with ThreadPoolExecutor() as pool:
        return dict(zip(SHARED_MEMORY, pool.map(compile_for, SHARED_MEMORY), strict=True))


@each_target
def test_every_kernel_compiles(compiled, target):
    names = {name for name, _ in compiled[target]["shared_memory"]}
    assert sorted(names) == sorted(compiled[target]["declared"])


@each_target
def test_every_variant_fits_in_shared_memory(compiled, target):
    variants = compiled[target]["shared_memory"]
    assert [(name, size) for name, size in variants if size > SHARED_MEMORY[target]] == []


@each_target
def test_one_prefill_and_one_decode_compile_all_that_a_model_needs(compiled, target):
    assert compiled[target]["after_warm_up"] == []


@each_target
def test_loads_are_vectorised(compiled, target):
    assert compiled[target]["narrow_loads"] == []


@each_target
def test_quantized_matmuls_load_16_bytes_at_a_time_and_spill_nothing(compiled, target):
    assert compiled[target]["wasteful"] == []
