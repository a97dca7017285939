"""The special tokens that a tokenizer puts around one text, or around a pair."""

from typing import NamedTuple, Self

from tokenizers import Encoding


class Frame(NamedTuple):
    """Learnt once, so that texts can be cut and paired as plain lists."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int | None = None
    """How many of `between` come before the second text's token type starts, if it has its own."""

    @classmethod
    def of(cls, example: Encoding) -> Self:
        gaps: list[list[int]] = [[], [], []]
        gap, second_type = 0, None
        for token, text, kind in zip(
            example.ids, example.sequence_ids, example.type_ids, strict=True
        ):
            if kind and second_type is None:
                second_type = len(gaps[1])
            if text is None:
                gaps[gap].append(token)
            else:
                gap = 2 if text == example.n_sequences - 1 else 1
        return cls(gaps[0], gaps[1], gaps[2], second_type)

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: list[int], second: list[int]) -> list[int]:
        return [*self.before, *first, *self.between, *second, *self.after]

    def second_start(self, first: list[int]) -> int:
        """0 if all tokens have one type."""
        if self.second_type is None:
            return 0
        return len(self.before) + len(first) + self.second_type


NO_FRAME = Frame([], [], [])
