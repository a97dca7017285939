"""`/v1/logits`."""

from fastapi import Request, Response

from onward.api.reading import read_request
from onward.api.responses import start_stream
from onward.bodies.logits import LogitsRequest, logit_rows, write_json, write_safetensors


async def compute_logits(request: Request) -> Response:
    model, body = await read_request(request, LogitsRequest)
    rows = await logit_rows(model, body, request.state.tenant)
    request.state.record.usage = rows.usage
    if body.encoding_format == "safetensors":
        return await start_stream(request, write_safetensors(rows), "application/octet-stream")
    chunks = write_json(rows, as_base64=body.encoding_format == "base64")
    return await start_stream(request, chunks, "application/json")
