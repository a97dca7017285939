"""A choice that waits for the rest of its reply, in a tenth of the memory that objects take."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgpack

from onward.generation.generation import Delta, ScoredToken


@dataclass
class _PackedScores:
    records: list[bytes] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[ScoredToken]:
        for record in self.records:
            token, offset, logprob, top = msgpack.unpackb(record, use_list=False)
            yield ScoredToken(token, offset, logprob, list(top))

    def __contains__(self, score: object) -> bool:
        return any(score == own for own in self)


class PackedChoice:
    def __init__(self) -> None:
        self._text, self._token_ids, self._scores = bytearray(), array("i"), _PackedScores()
        self._last: Delta | None = None

    def add(self, delta: Delta) -> int:
        """Returns the bytes that it has gained."""
        text = delta.text.encode()
        self._text += text
        self._token_ids.extend(delta.token_ids)
        size = len(text) + self._token_ids.itemsize * len(delta.token_ids)
        for score in delta.scores:
            record = msgpack.packb(score, use_single_float=True)  # Logprobs are float32.
            self._scores.records.append(record)
            size += record.__sizeof__()
        if delta.finish_reason:
            self._last = delta._replace(text="", token_ids=[], scores=[])
        return size

    def whole(self) -> Delta:
        """Its scores are unpacked only as they are read."""
        assert self._last is not None
        text, token_ids = self._text.decode(), self._token_ids.tolist()
        return self._last._replace(text=text, token_ids=token_ids, scores=self._scores)
