import pytest

from onward_worker.kernels import dispatch


@pytest.fixture(autouse=True)
def _forget_the_platform():
    yield
    dispatch.use_platform(None)
