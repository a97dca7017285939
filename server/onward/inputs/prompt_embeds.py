"""Reads `prompt_embeds`: base64 of a matrix from `torch.save` or `numpy.save`. No pickle is run."""

import base64
import math
import pickletools
from io import BytesIO
from typing import Any
from zipfile import ZIP_STORED, ZipFile

import numpy as np
from numpy.typing import NDArray

from onward.errors import ContextError, RequestError
from onward.inputs.prompt import Prompt, digest
from onward.inputs.tokenizer import Tokenizer
from onward_protocol.limits import WorkerInfo
from onward_protocol.multimodal import Media

_PARAM = "prompt_embeds"
_STORAGES: dict[str, np.dtype[Any]] = {
    "torch FloatStorage": np.dtype("<f4"),
    "torch HalfStorage": np.dtype("<f2"),
    "torch BFloat16Storage": np.dtype("<u2"),
}
_MAX_PICKLE_BYTES = 4096
_MAX_ZIP_ENTRIES = 1000
_BOOKKEEPING = {"PROTO", "FRAME", "BINPUT", "BINGET"}


def read_embeds(
    text: str, limits: WorkerInfo, tokenizer: Tokenizer, keep_last: int | None = None
) -> Prompt:
    try:
        content = base64.b64decode(text, validate=True)
        is_numpy = content.startswith(np.lib.format.MAGIC_PREFIX)
        matrix = np.load(BytesIO(content), allow_pickle=False) if is_numpy else _read_torch(content)
    except Exception as error:  # Four parsers take part, and each fails in several ways.
        message = f"{_PARAM} is not base64 of a saved tensor: {error!s:.200}"
        raise RequestError(message, _PARAM) from error
    shape = matrix.shape
    if matrix.ndim == 3 and len(matrix) == 1:
        matrix = matrix[0]
    if matrix.dtype.kind != "f":
        raise RequestError(f"{_PARAM} holds {matrix.dtype!s:.50}, and not floats", _PARAM)
    if matrix.shape[1:] != (limits.hidden_size,) or not len(matrix):
        wanted = f"a row of {limits.hidden_size} for each of one or more tokens"
        raise RequestError(f"{_PARAM} has the shape {shape}; this model needs {wanted}", _PARAM)
    matrix = matrix[-keep_last:] if keep_last else matrix
    if len(matrix) > limits.max_model_len:
        raise ContextError(limits.max_model_len, f"the prompt has {len(matrix)}", _PARAM)
    with np.errstate(over="ignore"):
        rows = np.array(matrix, np.float32, order="C")  # A view would keep its whole storage.
    if not np.isfinite(rows).all():
        raise RequestError(f"{_PARAM} holds a value that is NaN or infinite", _PARAM)
    # No output goes on past a stop token, so no drafter takes this one for the start of a phrase.
    placeholder = min((t for t in tokenizer.stop_token_ids if t < limits.vocab_size), default=0)
    media = Media(0, len(rows), digest(rows), embeddings=rows)
    return Prompt(
        [placeholder] * len(rows),
        media=(media,),
        source_bytes=len(text) + rows.nbytes,
        media_bytes=rows.nbytes,
    )


def _read_torch(content: bytes) -> NDArray[Any]:
    if content.count(b"PK\x01\x02") > _MAX_ZIP_ENTRIES:
        raise ValueError("the archive has too many entries")
    archive = ZipFile(BytesIO(content))
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def read(name: str, max_bytes: int) -> bytes:
        if not (entry := entries.get(name)) or entry.compress_type != ZIP_STORED:
            raise ValueError(f"the archive has no uncompressed {name}")
        if entry.file_size > max_bytes:
            raise ValueError(f"{name} is too large")
        return archive.read(entry)

    if "byteorder" in entries and read("byteorder", 16) != b"little":
        raise ValueError("it is not little-endian")
    dtype, key, offset, shape, strides = _describe(read("data.pkl", _MAX_PICKLE_BYTES))
    values = np.frombuffer(read(f"data/{key}", len(content)), dtype)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if min(offset, *shape, *strides) < 0 or max(last + 1, math.prod(shape)) > len(values):
        raise ValueError("the tensor is larger than its storage")
    if dtype.kind == "u":  # bfloat16 is the upper half of a float32.
        values = (values.astype(np.uint32) << 16).view(np.float32)
    steps = [stride * values.itemsize for stride in strides]
    return np.ndarray(shape, values.dtype, values, offset * values.itemsize, steps)


def _describe(pickled: bytes) -> tuple[np.dtype[Any], str, int, list[int], list[int]]:
    """A tensor's pickle is one call, so its literals, in order, say all that there is."""
    literals = [
        argument
        for opcode, argument, _ in pickletools.genops(pickled)
        if argument not in (None, "torch._utils _rebuild_parameter", "collections OrderedDict")
        and opcode.name not in _BOOKKEEPING
    ]
    match literals:
        case ["torch._utils _rebuild_tensor_v2", "storage", kind, str(key), _, _, *sizes] if len(
            sizes
        ) in (3, 5, 7) and all(type(size) is int for size in sizes):
            if kind not in _STORAGES:
                raise ValueError(f"it holds a {kind}, and not float32, float16 or bfloat16")
            offset, *rest = sizes
            return _STORAGES[kind], key, offset, rest[: len(rest) // 2], rest[len(rest) // 2 :]
    raise ValueError("the file must hold one dense matrix, and nothing else")
