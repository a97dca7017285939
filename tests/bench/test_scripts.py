"""No test runs the benchmarks, so at least their imports must keep up with the packages."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_every_benchmark_imports():
    bench = ROOT / "bench"
    # A driver runs in its peer's own environment.
    files = [file for file in bench.rglob("[a-z]*.py") if not file.stem.endswith("_driver")]
    modules = [".".join(file.relative_to(bench).with_suffix("").parts) for file in files]
    assert "gpu" in modules
    subprocess.run([sys.executable, "-c", f"import {', '.join(modules)}"], cwd=bench, check=True)
