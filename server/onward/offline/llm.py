"""The Python API."""

import asyncio
import os
import weakref
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypeVar

import numpy as np
from PIL.Image import Image
from pydantic import TypeAdapter, ValidationError
from tqdm import tqdm

from onward.endpoints.base import Prepared
from onward.endpoints.completions_base import ChoicesReply
from onward.endpoints.embeddings import EmbeddingReply
from onward.endpoints.recommendations import RecommendationReply, RecommendedItem
from onward.endpoints.rerank import RerankReply
from onward.endpoints.schema import Json
from onward.errors import RequestError
from onward.offline.outputs import (
    CompletionOutput,
    LogitsOutput,
    RequestOutput,
    streamed_outputs,
    whole_images,
    whole_logits,
    whole_output,
)
from onward.offline.requests import (
    CHAT,
    EMBED,
    GENERATE,
    LOGITS,
    RECOMMEND,
    SCORE,
    ImageFile,
    Method,
    Params,
    as_json,
    fields_for_each,
    image_method,
)
from onward.offline.runtime import BackgroundModel, for_each
from onward.options import ModelOptions
from onward_protocol.arrays import F32, F32Matrix
from onward_protocol.errors import OnwardError

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = str | Sequence[Mapping[str, Any]]
Stream = Generator[CompletionOutput, None, None]
Output = TypeVar("Output")
Choices = TypeVar("Choices", bound=ChoicesReply)


class LLM:
    """A model, with its own scheduler and worker. Any thread may use it.

    `options` are the model flags of `onward serve`, and `fields` those of its requests.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._background = BackgroundModel(_read_options(options | {"model": model}))
        self._model = self._background.model
        self._finalizer = weakref.finalize(self, self._background.close)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        **fields: Any,
    ) -> list[RequestOutput]:
        """Continues each text or list of token ids. Even one prompt gives a list."""
        return self._run(GENERATE, whole_output, prompts, sampling_params, fields, use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        **fields: Any,
    ) -> list[RequestOutput]:
        """Replies to each conversation. A string stands for one message from the user."""
        return self._run(CHAT, whole_output, messages, sampling_params, fields, use_tqdm)

    def logits(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: Params = None,
        *,
        use_tqdm: bool = False,
        **fields: Any,
    ) -> list[LogitsOutput]:
        """The logits at each prompt's last position, or at those that `fields` choose."""
        return self._run(LOGITS, whole_logits, prompts, params, fields, use_tqdm)

    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: Params = None,
        *,
        use_tqdm: bool = False,
        **fields: Any,
    ) -> F32Matrix:
        """A row for each text or list of token ids."""
        rows = self._run(EMBED, EmbeddingReply.embeddings, prompts, params, fields, use_tqdm)
        return np.concatenate(rows) if rows else np.empty((0, 0), np.float32)

    def score(self, query: str, documents: str | Iterable[str], **fields: Any) -> F32:
        """Each document's relevance to the query, in the order given."""
        each = SCORE.prompts(documents)
        texts = {"query": as_json(query, "query"), "documents": each}
        return self._run(SCORE, RerankReply.scores, texts, None, fields, False)[0]

    def recommend(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: Params = None,
        *,
        use_tqdm: bool = False,
        **fields: Any,
    ) -> list[list[RecommendedItem]]:
        """For each text or list of token ids, the catalogue's likeliest items, best first."""
        return self._run(RECOMMEND, RecommendationReply.items, prompts, params, fields, use_tqdm)

    def draw(
        self,
        prompts: str | Iterable[str],
        params: Params = None,
        *,
        image: ImageFile | None = None,
        mask: ImageFile | None = None,
        use_tqdm: bool = False,
        **fields: Any,
    ) -> list[Image]:
        """`n` images for each prompt in turn, or edits of `image`. Each `info` holds its seed."""
        method = image_method(image=image, mask=mask)
        results = self._run(method, whole_images, prompts, params, fields, use_tqdm)
        return [one for images in results for one in images]

    def stream(self, prompt: Prompt, sampling_params: Params = None, **fields: Any) -> Stream:
        """`generate` for one prompt, in parts. Closing or dropping the stream cancels it."""
        return self._stream(GENERATE, prompt, sampling_params, fields)

    def stream_chat(
        self, messages: Conversation, sampling_params: Params = None, **fields: Any
    ) -> Stream:
        """`chat` for one conversation, in parts."""
        return self._stream(CHAT, messages, sampling_params, fields)

    def close(self) -> None:
        """Ends the processes. Calls that are still running raise an error."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        method: Method[Prepared],
        finish: Callable[[Prepared], Awaitable[Output]],
        one_or_many: object,
        params: Params,
        fields: Json,
        use_tqdm: bool,
    ) -> list[Output]:
        prompts = method.prompts(one_or_many)
        own_fields = fields_for_each(len(prompts), params, fields)
        replies: dict[int, Prepared] = {}
        outputs: dict[int, Output] = {}

        async def run_one(index: int) -> None:
            with _naming_index(index, len(prompts)):
                outputs[index] = await finish(replies.pop(index))
            if use_tqdm:
                bar.update()

        async def run() -> None:
            # All are checked first, so that a bad last prompt does not waste an hour's work.
            for index, prompt in enumerate(prompts):
                with _naming_index(index, len(prompts)):
                    replies[index] = await method.prepare(self._model, prompt, own_fields[index])
                await asyncio.sleep(0)  # Other callers, and Ctrl-C, get a turn.
            await for_each(self._model, range(len(prompts)), run_one)

        with ExitStack() as stack:
            if use_tqdm:  # Even a disabled bar starts a thread and fixes multiprocessing's context.
                bar = stack.enter_context(tqdm(total=len(prompts), unit="prompt"))
            self._background.call(run)
        return [outputs[index] for index in range(len(prompts))]

    def _stream(
        self, method: Method[Choices], given: object, params: Params, fields: Json
    ) -> Stream:
        if len(prompts := method.prompts(given)) != 1:
            raise RequestError(f"a stream takes one prompt, not {len(prompts)}")
        [own_fields] = fields_for_each(1, params, fields)
        if own_fields.get("prompt_logprobs") is not None:
            raise RequestError("prompt_logprobs is not supported in a stream", "prompt_logprobs")
        reply = self._background.call(lambda: method.prepare(self._model, prompts[0], own_fields))

        def parts() -> Stream:
            """As a closure over `self`, it keeps the model open."""
            yield from self._background.iterate(streamed_outputs(reply))

        return parts()


def _read_options(options: Json) -> ModelOptions:
    if unknown := options.keys() - ModelOptions.__dataclass_fields__.keys():
        raise OnwardError(f"{min(unknown)} is not an option of LLM")
    texts = {name: os.fspath(v) for name, v in options.items() if isinstance(v, os.PathLike)}
    texts["speculate"] = str(options.get("speculate", ModelOptions.speculate))
    try:
        return TypeAdapter(ModelOptions).validate_python(options | texts)
    except ValidationError as error:
        fault = error.errors()[0]
        raise OnwardError(f"{fault['loc'][0]}: {fault['msg']}") from None


@contextmanager
def _naming_index(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if count > 1:
            error.args = (f"at index {index}: {error}",)
        raise
