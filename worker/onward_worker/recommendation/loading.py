"""From a model's files and a catalogue to a runner that recommends."""

from onward_protocol.control import WorkerConfig
from onward_protocol.errors import OnwardError
from onward_worker.kernels.platforms import Platform
from onward_worker.runner.base import Runner


def load_recommender(config: WorkerConfig, platform: Platform) -> Runner:
    raise OnwardError("--catalogue is not supported yet")
