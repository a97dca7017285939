"""A reader for each format of checkpoint. All give `StoredTensor`s."""

import torch

from onward_protocol.hub.model_files import ModelFiles
from onward_worker.weights.checkpoint import StoredCheckpoint
from onward_worker.weights.readers import methods
from onward_worker.weights.readers.pool import QuantizationMethod, TensorPool
from onward_worker.weights.readers.tensor_files import read_tensor_files


def open_checkpoint(
    files: ModelFiles, device: torch.device, quantization: QuantizationMethod | None = None
) -> StoredCheckpoint:
    if files.gguf:
        from onward_worker.weights.readers.gguf import read_gguf  # Its package is slow to import.

        return StoredCheckpoint(files, files.gguf.paths, read_gguf(files.gguf), device)
    paths = files.shards()
    pool = TensorPool(read_tensor_files(paths))
    if not quantization and (settings := methods.find_settings_file(files, pool)):
        quantization, paths = methods.read_settings_file(settings), [*paths, settings]
    tensors = methods.decode(files, pool, quantization)
    return StoredCheckpoint(files, paths, tensors, device)
