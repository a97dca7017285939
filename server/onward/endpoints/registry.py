"""The endpoints that HTTP serves, and those that batch files may name."""

from typing import Any

from onward.endpoints.base import Endpoint
from onward.endpoints.chat import CHAT
from onward.endpoints.completions import COMPLETIONS
from onward.endpoints.embeddings import EMBEDDINGS
from onward.endpoints.images import EDITS, IMAGES
from onward.endpoints.logits import LOGITS
from onward.endpoints.recommendations import RECOMMENDATIONS
from onward.endpoints.rerank import COHERE_RERANK, RERANK

IN_BATCHES: list[Endpoint[Any, Any]] = [CHAT, COMPLETIONS, EMBEDDINGS, RERANK, RECOMMENDATIONS]
ENDPOINTS: list[Endpoint[Any, Any]] = [*IN_BATCHES, COHERE_RERANK, LOGITS, IMAGES, EDITS]
