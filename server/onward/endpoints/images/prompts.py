"""Counts a drawing's prompts with the worker's own tokenizer."""

from functools import lru_cache

from tokenizers import Tokenizer

from onward.errors import RequestError
from onward_protocol.diffusion import DiffusionParams
from onward_protocol.limits import DiffusionInfo


def count_tokens(diffusion_info: DiffusionInfo, diffusion_params: DiffusionParams) -> int:
    """Raises RequestError if the text encoder could not read all of one."""
    texts, most = (
        list(map(diffusion_info.clean, diffusion_params.prompts)),
        diffusion_info.prompt_tokens,
    )
    counts = list(map(len, _load(diffusion_info.tokenizer).encode_batch_fast(texts)))
    for count, param in zip(counts, ("prompt", "negative_prompt"), strict=False):
        if count > most:
            raise RequestError(f"{param} has {count} tokens; the limit is {most}", param)
    return sum(counts)


@lru_cache(1)
def _load(definition: bytes) -> Tokenizer:
    tokenizer: Tokenizer = Tokenizer.from_buffer(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
