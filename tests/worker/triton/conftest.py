from importlib import util

import numpy as np
import pytest
import torch

from onward_worker.kernels import dispatch, platforms

collect_ignore_glob = [] if util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(autouse=True)
def _surroundings():
    """References call only portable operations, and the interpreter overflows as a GPU does."""
    torch.manual_seed(0)
    dispatch.use_platform(platforms.detect("portable"))
    with np.errstate(all="ignore"):
        yield
    dispatch.use_platform(None)


@pytest.fixture(autouse=True)
def _dirty_memory(monkeypatch):
    """Fresh tensors hold NaN or a wild index, so that reading one before writing it shows."""
    new_empty = torch.Tensor.new_empty

    def dirty(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        wild = 12345 if tensor.itemsize > 1 else 123
        return tensor.fill_(torch.nan if tensor.is_floating_point() else wild)

    monkeypatch.setattr(torch.Tensor, "new_empty", dirty)
