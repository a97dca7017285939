"""From a pipeline's files to a runner that draws."""

from onward_protocol.control import WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.model_files import ModelFiles
from onward_worker.kernels.platforms import Platform
from onward_worker.runner.base import Runner


def load_painter(config: WorkerConfig, platform: Platform, files: ModelFiles) -> Runner:
    raise OnwardError("diffusion pipelines are not supported yet")
