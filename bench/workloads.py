"""The workloads of the comparison, and their prompts.

`questions.txt` and the tasks below are model-written. Passages come from Python's own reference
manual and from the licence texts of the operating system.
"""

import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from onward.cli.bench.report import Summary
from onward_protocol.errors import OnwardError

TEMPLATE_TOKENS = 30
"""What SmolLM2's chat template adds to a message."""

_TASKS = (
    "Explain this to a beginner.",
    "Why might this matter in practice?",
    "Give an example of your own.",
    "Discuss the drawbacks of this.",
    "Write three quiz questions on this.",
    "What could go wrong here, and why?",
    "Make up an analogy for this.",
)
_REQUESTS = (
    "I am writing a column for a local newspaper, so keep the tone light and avoid jargon.",
    "This is for my grandmother, who is curious about everything and likes practical examples.",
    "We argued about this at dinner last night and nobody could give a convincing answer.",
    "Please be thorough, because I have to present it to my evening class on Thursday.",
    "Assume that I am intelligent but have never had a reason to think about this before.",
    "The few pages that I found online were confusing and seemed to contradict each other.",
)
_STYLES = (
    "Start with the most important point and then add the details.",
    "Use complete sentences, and finish with one thing worth remembering.",
    "Take as much room as you need, and be concrete wherever you can.",
    "Plain language would suit me better than a formal academic style.",
    "It would help if you also mentioned something that people often overlook.",
)


class Texts:
    """Deals out questions and passages, each once, so that no cache can have seen them."""

    def __init__(self, tokenizer: Tokenizer, seed: int) -> None:
        self._tokenizer = tokenizer
        self._random = random.Random(seed)
        questions = Path(__file__).with_name("questions.txt").read_text().splitlines()
        self._questions = self._shuffled(questions)
        self._paragraphs = self._shuffled(read_paragraphs())

    def question(self) -> str:
        return self._next(self._questions)

    def detailed_question(self) -> str:
        return " ".join([self.question(), *map(self._random.choice, (_REQUESTS, _STYLES))])

    def passage_with_task(self, prompt_tokens: int) -> str:
        task = "\n\n" + self._random.choice(_TASKS)
        length = prompt_tokens - TEMPLATE_TOKENS - len(self._token_ends(task))
        text = self._next(self._paragraphs)
        while len(ends := self._token_ends(text)) < length:
            text += "\n\n" + self._next(self._paragraphs)
        return text[: ends[length - 1]] + task

    def _token_ends(self, text: str) -> list[int]:
        return [end for _, end in self._tokenizer.encode(text, add_special_tokens=False).offsets]

    def _shuffled(self, texts: list[str]) -> Iterator[str]:
        return iter(self._random.sample(texts, len(texts)))

    def _next(self, texts: Iterator[str]) -> str:
        text = next(texts, None)
        if text is None:
            raise OnwardError("not enough fresh text: lower --repeats, and run again with --seed")
        return text


@dataclass(frozen=True)
class Workload:
    name: str
    concurrency: int
    max_tokens: int
    prompts: Callable[[Texts], list[str]]
    """The prompts of one repeat."""
    figure: Callable[[Summary], float]
    """Tokens a second."""


def _decode_speed(summary: Summary) -> float:
    if not summary.tpot_ms:
        raise OnwardError("a reply ended at its first token: run again with another --seed")
    return 1000 / summary.tpot_ms["mean"]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            "single",
            concurrency=1,
            max_tokens=96,
            prompts=lambda texts: [texts.question() for _ in range(3)],
            figure=lambda summary: summary.output_throughput,
        ),
        Workload(
            "batch",
            concurrency=32,
            max_tokens=96,
            prompts=lambda texts: [
                texts.passage_with_task(85) if index % 2 else texts.detailed_question()
                for index in range(32)
            ],
            figure=lambda summary: summary.output_throughput,
        ),
        Workload(
            "prefill",
            concurrency=1,
            max_tokens=1,
            prompts=lambda texts: [texts.passage_with_task(1050) for _ in range(2)],
            figure=lambda summary: summary.input_throughput,
        ),
        Workload(
            "long",
            concurrency=1,
            max_tokens=96,
            prompts=lambda texts: [f"{texts.passage_with_task(3980)} Then: {texts.question()}"],
            figure=_decode_speed,
        ),
    )
}


def deal_prompts(
    workloads: list[Workload], tokenizer: Tokenizer, repeats: int, seed: int
) -> dict[str, list[list[str]]]:
    """For each workload, one wave of prompts to warm up with, then the prompts of each repeat."""
    texts = Texts(tokenizer, seed)
    return {
        workload.name: [workload.prompts(texts)[: workload.concurrency]]
        + [workload.prompts(texts) for _ in range(repeats)]
        for workload in workloads
    }


def read_paragraphs() -> list[str]:
    """Prose only, without tables or code, and no two paragraphs that start alike."""
    licences = sorted(Path("/usr/share/common-licenses").glob("*"))
    by_opening: dict[tuple[str, ...], str] = {}
    for document in [*topics.values(), *(path.read_text(errors="replace") for path in licences)]:
        for paragraph in re.split(r"\n\s*\n", document):
            words = paragraph.split()
            is_prose = len(words) >= 20 and sum(map(str.isalpha, words)) > 0.7 * len(words)
            if is_prose:
                by_opening.setdefault(tuple(words[:3]), " ".join(words))
    return list(by_opening.values())
