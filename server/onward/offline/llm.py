"""The Python API."""

import asyncio
import os
import weakref
from collections.abc import (
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
from PIL.Image import Image
from pydantic import TypeAdapter, ValidationError
from tqdm import tqdm

from onward.bodies.embeddings import EmbeddingReply
from onward.bodies.recommendations import RecommendationReply, RecommendedItem
from onward.bodies.reply import Reply
from onward.bodies.rerank import RerankReply
from onward.bodies.schema import Json
from onward.errors import RequestError
from onward.offline.background import Background
from onward.offline.drawing import ImageFile, prepare_painting, read_files, whole_images
from onward.offline.outputs import (
    CompletionOutput,
    LogitsOutput,
    RequestOutput,
    streamed_outputs,
    whole_logits,
    whole_output,
)
from onward.offline.pooling import prepare_embedding, prepare_scores
from onward.offline.recommendations import prepare_recommendation
from onward.offline.requests import (
    Params,
    as_json,
    fields_for_each,
    prepare_chat,
    prepare_logits,
    prepare_text,
)
from onward.offline.running import for_each
from onward.options import ModelOptions
from onward.served_model import ServedModel
from onward_protocol.arrays import F32, F32Matrix
from onward_protocol.errors import OnwardError

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = str | Sequence[Mapping[str, Any]]
Stream = Generator[CompletionOutput, None, None]
Submit = TypeVar("Submit")
Output = TypeVar("Output")
_Prepare = Callable[[ServedModel, Any, Json], Coroutine[Any, Any, Submit]]


class LLM:
    """A model, with its own scheduler and worker. Any thread may use it.

    `options` are the model flags of `onward serve`, and `fields` those of its requests.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._background = Background(_read_options(options | {"model": model}))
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
        each = _one_or_many(as_json(prompts, "prompts"), part=int)
        return self._run(prepare_text, whole_output, each, sampling_params, fields, use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        **fields: Any,
    ) -> list[RequestOutput]:
        """Answers each conversation. A string stands for one message from the user."""
        each = _one_or_many(as_json(messages, "messages"), part=dict)
        return self._run(prepare_chat, whole_output, each, sampling_params, fields, use_tqdm)

    def logits(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: Params = None,
        *,
        use_tqdm: bool = False,
        **fields: Any,
    ) -> list[LogitsOutput]:
        """The logits at each prompt's last position, or at those that `fields` choose."""
        each = _one_or_many(as_json(prompts, "prompts"), part=int)
        return self._run(prepare_logits, whole_logits, each, params, fields, use_tqdm)

    def embed(
        self,
        prompts: str | Sequence[int] | Iterable[str | Sequence[int]],
        params: Params = None,
        *,
        use_tqdm: bool = False,
        **fields: Any,
    ) -> F32Matrix:
        """A row for each text or list of token ids."""
        each = _one_or_many(as_json(prompts, "prompts"), part=int)
        rows = self._run(
            prepare_embedding, EmbeddingReply.embeddings, each, params, fields, use_tqdm
        )
        return np.concatenate(rows) if rows else np.empty((0, 0), np.float32)

    def score(self, query: str, documents: str | Iterable[str], **fields: Any) -> F32:
        """Each document's relevance to the query, in the order given."""
        each = _one_or_many(as_json(documents, "documents"), part=int)
        texts = {"query": as_json(query, "query"), "documents": each}
        return self._run(prepare_scores, RerankReply.scores, [texts], None, fields, False)[0]

    def recommend(
        self,
        prompts: str | Sequence[int] | Iterable[str | Sequence[int]],
        params: Params = None,
        *,
        use_tqdm: bool = False,
        **fields: Any,
    ) -> list[list[RecommendedItem]]:
        """For each text or list of token ids, the catalogue's likeliest items, best first."""
        each = _one_or_many(as_json(prompts, "prompts"), part=int)
        finish = RecommendationReply.items
        return self._run(prepare_recommendation, finish, each, params, fields, use_tqdm)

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
        each = _one_or_many(as_json(prompts, "prompts"), part=int)
        prepare = partial(prepare_painting, read_files(image=image, mask=mask))
        drawn = self._run(prepare, whole_images, each, params, fields, use_tqdm)
        return [one for images in drawn for one in images]

    def stream(self, prompt: Prompt, sampling_params: Params = None, **fields: Any) -> Stream:
        """`generate` for one prompt, in parts. Closing or dropping the stream cancels it."""
        each = _one_or_many(as_json(prompt, "prompt"), part=int)
        return self._stream(prepare_text, each, sampling_params, fields)

    def stream_chat(
        self, messages: Conversation, sampling_params: Params = None, **fields: Any
    ) -> Stream:
        """`chat` for one conversation, in parts."""
        each = _one_or_many(as_json(messages, "messages"), part=dict)
        return self._stream(prepare_chat, each, sampling_params, fields)

    def close(self) -> None:
        """Ends the processes. Calls that are still running raise an error."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        prepare: _Prepare[Submit],
        finish: Callable[[Submit], Awaitable[Output]],
        prompts: list[Any],
        params: Params,
        fields: Json,
        use_tqdm: bool,
    ) -> list[Output]:
        own_fields = fields_for_each(len(prompts), params, fields)
        jobs: dict[int, Submit] = {}
        outputs: dict[int, Output] = {}

        async def answer(index: int) -> None:
            with _blaming(index, len(prompts)):
                outputs[index] = await finish(jobs.pop(index))
            if use_tqdm:
                bar.update()

        async def run() -> None:
            # All are checked first, so that a bad last prompt does not waste an hour's work.
            for index, prompt in enumerate(prompts):
                with _blaming(index, len(prompts)):
                    jobs[index] = await prepare(self._model, prompt, own_fields[index])
                await asyncio.sleep(0)  # Other callers, and Ctrl-C, get a turn.
            await for_each(self._model, range(len(prompts)), answer)

        with ExitStack() as stack:
            if use_tqdm:  # Even a disabled bar starts a thread and fixes multiprocessing's context.
                bar = stack.enter_context(tqdm(total=len(prompts), unit="prompt"))
            self._background.call(run)
        return [outputs[index] for index in range(len(prompts))]

    def _stream(
        self, prepare: _Prepare[Reply], prompts: list[Any], params: Params, fields: Json
    ) -> Stream:
        if len(prompts) != 1:
            raise RequestError(f"a stream takes one prompt, not {len(prompts)}")
        [own_fields] = fields_for_each(1, params, fields)
        reply = self._background.call(lambda: prepare(self._model, prompts[0], own_fields))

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


def _one_or_many(value: Any, part: type) -> list[Any]:
    """A list whose items are of the type `part` is a single prompt."""
    is_many = isinstance(value, list) and not (value and isinstance(value[0], part))
    return value if is_many else [value]


@contextmanager
def _blaming(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if count > 1:
            error.args = (f"at index {index}: {error}",)
        raise
