"""The methods of quantization that onward reads, and which of them a checkpoint has."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator, ValidationError

from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles, first_fault, read_json
from onward_worker.weights.checkpoint import StoredTensor
from onward_worker.weights.readers.auto_round import AutoRoundMethod
from onward_worker.weights.readers.awq import AwqMethod
from onward_worker.weights.readers.compressed_tensors import CompressedTensorsMethod
from onward_worker.weights.readers.fp4 import Mxfp4Method
from onward_worker.weights.readers.fp8 import Fp8Method
from onward_worker.weights.readers.gptq import GptqMethod, GroupedMethod
from onward_worker.weights.readers.modelopt import ModelOptMethod
from onward_worker.weights.readers.pool import QuantizationMethod, TensorPool

_METHODS: dict[str, type[QuantizationMethod]] = {
    "auto-round": AutoRoundMethod,
    "awq": AwqMethod,
    "compressed-tensors": CompressedTensorsMethod,
    "fp8": Fp8Method,
    "gptq": GptqMethod,
    "modelopt": ModelOptMethod,
    "mxfp4": Mxfp4Method,
}
_SETTINGS_FILES = {
    "quantize_config.json": ("gptq", ".qweight"),
    "hf_quant_config.json": ("modelopt", ".weight_scale"),
}
"""Where older tools put the quantization_config: its method, and an ending of their tensors."""


def _parse(fields: Any) -> QuantizationMethod:
    if not isinstance(fields, dict):
        raise ValueError("it must be an object")
    # Older versions of ModelOpt name only their algorithm.
    method = fields.get("quant_method") or ("quant_algo" in fields and "modelopt")
    if not isinstance(method, str) or method not in _METHODS:
        fault = f"its quant_method is {method!s:.80}" if method else "it has no quant_method"
        raise ValueError(f"{fault}, and onward reads {', '.join(_METHODS)} and GGUF files")
    return _METHODS[method].model_validate(fields)


QuantizationConfig = Annotated[QuantizationMethod, PlainValidator(_parse)]


def find_settings_file(files: ModelFiles, pool: TensorPool) -> Path | None:
    """Only if the tensors call for one, so that other models do not ask the hub for it."""
    names = [name for name, (_, ending) in _SETTINGS_FILES.items() if pool.stems(ending)]
    return files.find(*names)


def read_settings_file(path: Path) -> QuantizationMethod:
    method, _ = _SETTINGS_FILES[path.name]
    try:
        return _parse({"quant_method": method} | read_json(path))
    except ValidationError as error:
        what, why = first_fault(error)
        raise OnwardError(f"{what} in {path} is not supported: {why}") from None
    except ValueError as error:
        raise OnwardError(f"{path} is not supported: {error}") from None


def decode(
    files: ModelFiles, pool: TensorPool, method: QuantizationMethod | None
) -> dict[str, StoredTensor]:
    """Checks every quantized weight's shapes and types, but reads none."""
    if method is None:
        if pool.stems(".qweight") or pool.stems(".weight_packed"):
            raise OnwardError(f"{files.name} is quantized, but has no quantization_config")
        return pool.rest()
    decoded = dict(method.decode(pool))
    if isinstance(method, GroupedMethod):
        decoded |= _conv1d_weights(files, decoded)
    if name := pool.unexplained() or next((name for name in decoded if name in pool), None):
        raise OnwardError(f"the quantization_config of {files.name} does not explain {name}")
    return pool.rest() | decoded


def _conv1d_weights(files: ModelFiles, decoded: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """GPT-2's are packed like any others, but as floats they are [inputs, outputs]."""
    own = {name: tensor for name, tensor in decoded.items() if ".c_" in name}
    if not own or read_json(files.require("config.json")).get("model_type") != "gpt2":
        return {}
    return {name: t._replace(shape=t.shape[::-1], transposed=True) for name, t in own.items()}
