"""The vision towers on these kernels, against the portable operations."""

import numpy as np
import pytest
import torch

from onward_protocol.control import WorkerConfig
from onward_worker.kernels import dispatch, platforms
from onward_worker.loader.model_loader import ModelLoader
from onward_worker.loader.sizing import Sizing
from onward_worker.weights.formats import WeightBits
from tests.image_models import picture, save_tiny_qwen, save_tiny_smolvlm
from tests.worker.triton.device import DEVICE, ON_GPU
from tests.worker.triton.test_generation import INTERPRETED

pytestmark = pytest.mark.triton


@pytest.mark.parametrize(
    ("save", "size"), [(save_tiny_smolvlm, (50, 50)), (save_tiny_qwen, (32, 8))]
)
def test_image_rows(tmp_path, save, size):
    config = WorkerConfig(save(tmp_path), "", dtype="float32")

    def rows(platform, device):
        dispatch.use_platform(platform)
        loader = ModelLoader(config, platform)
        model = loader.build(Sizing(config, loader.config, platform), WeightBits())
        return model.embed_image(torch.tensor(np.asarray(picture(*size)), device=device)).cpu()

    actual = rows(platforms.detect() if ON_GPU else INTERPRETED, DEVICE)
    torch.testing.assert_close(actual, rows(platforms.detect("portable"), "cpu"), atol=1e-4, rtol=0)
