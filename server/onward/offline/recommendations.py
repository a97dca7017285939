"""From Python's values to a request for recommendations."""

from typing import Any

from onward.bodies.recommendations import (
    RecommendationReply,
    RecommendationRequest,
    recommendation_reply,
)
from onward.bodies.schema import Json, validate
from onward.errors import RequestError
from onward.served_model import ServedModel


async def prepare_recommendation(
    model: ServedModel, prompt: Any, fields: Json
) -> RecommendationReply:
    if "prompt" in fields:
        raise RequestError("prompt is given twice", "prompt")
    request = validate(RecommendationRequest, fields | {"prompt": prompt})
    model.check_name(request.model)
    return await recommendation_reply(model, request)
