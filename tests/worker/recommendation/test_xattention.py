import pytest
import torch

from onward_worker.kernels import dispatch, ops, platforms
from tests.worker.beam_cases import SHAPES, Case

pytestmark = [
    pytest.mark.parametrize("shape", SHAPES),
    pytest.mark.parametrize(
        ("device", "dtype", "tolerance"),
        [
            ("portable", torch.float32, 1e-5),
            ("cpu", torch.float32, 1e-5),
            ("cpu", torch.bfloat16, 2e-3),
        ],
    ),
]


@pytest.fixture
def case(shape, device, dtype):
    dispatch.use_platform(platforms.detect(device))
    return Case([300, 1, 33, 64], shape, dtype, ops.allocate_cache, ops.rotate_and_cache)


@pytest.mark.parametrize("with_prompts", [True, False])
def test_beams_attend_as_if_their_keys_lay_end_to_end(case, with_prompts, tolerance):
    actual, expected = case.beams(ops, [50, 70, 0, 1], with_prompts)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def test_a_bias_follows_the_distance_to_each_key(case, tolerance):
    torch.testing.assert_close(*case.encoder(ops), atol=tolerance, rtol=0)
