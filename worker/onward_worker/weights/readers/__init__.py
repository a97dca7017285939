"""A reader for each format of checkpoint. All give `StoredTensor`s."""

import torch

from onward_protocol.hub.model_files import ModelFiles
from onward_worker.weights.checkpoint import StoredCheckpoint
from onward_worker.weights.readers import methods
from onward_worker.weights.readers.pool import QuantizationMethod
from onward_worker.weights.readers.tensor_files import read_tensor_files


def open_checkpoint(
    files: ModelFiles, device: torch.device, quantization: QuantizationMethod | None = None
) -> StoredCheckpoint:
    paths = files.shards()
    tensors = methods.decode(files, read_tensor_files(paths), quantization)
    return StoredCheckpoint(files, paths, tensors, device)
