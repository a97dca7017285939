"""Recommendations on an accelerator."""

import dataclasses

import pytest

from onward_worker.kernels import platforms
from onward_worker.tasks.recommendation import loading
from tests.worker.batches import load
from tests.worker.recommendation.test_recommending import assert_same, recommend, save

_TRITON = pytest.param("onward_worker.kernels.triton", marks=[pytest.mark.triton, pytest.mark.slow])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kernels", [None, _TRITON])
@pytest.mark.parametrize("kind", ["llama", "relu"])
def test_it_finds_what_a_cpu_finds(toy, tmp_path, monkeypatch, kind, kernels):
    device = dataclasses.replace(platforms.detect("toy"), name="other", kernels=kernels)
    monkeypatch.setattr(platforms, "PLATFORMS", [*platforms.PLATFORMS, device])
    monkeypatch.setattr(loading, "_ACCELERATOR_BEAMS", 4)
    model, path = save(tmp_path, kind), tmp_path / "items.csv"
    path.write_text("id,tokens\n" + "".join(f"{i},{i % 2} {i % 3} {i}\n" for i in range(9)))
    options = {"catalogue": str(path), "dtype": "float32", "max_model_len": 3, "max_num_seqs": 2}
    actual, expected = (
        recommend(load(model, device=name, **options), [[7, 8, 9], [5]], [3, 2])
        for name in ("other", "cpu")
    )
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)
