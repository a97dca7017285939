"""A reader for each format of checkpoint. All give `StoredTensor`s."""

import torch

from onward_protocol.hub.model_files import ModelFiles
from onward_worker.weights.checkpoint import StoredCheckpoint
from onward_worker.weights.readers import fp8
from onward_worker.weights.readers.tensor_files import read_tensor_files


def open_checkpoint(
    files: ModelFiles, device: torch.device, quantization: fp8.Fp8Config | None = None
) -> StoredCheckpoint:
    if files.gguf:
        from onward_worker.weights.readers.gguf import read_gguf  # Its package is slow to import.

        return StoredCheckpoint(files, files.gguf.paths, read_gguf(files.gguf), device)
    paths = files.shards()
    tensors = read_tensor_files(paths)
    if quantization:
        tensors = fp8.decode(tensors, quantization)
    return StoredCheckpoint(files, paths, tensors, device)
