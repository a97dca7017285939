"""Removes look-around from a regex, which llguidance lacks, by way of a finite automaton."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from onward.structured.json_schema.regexes import (
    ANY_CHAR,
    ANYTHING,
    Ahead,
    Alternation,
    Behind,
    Chars,
    Regex,
    RegexError,
    Repeat,
    nodes,
    union,
)

_MAX_STATES = 600
_MAX_NODES = 6000
_MAX_DEPTH = 80  # Rust's regexes may not nest much deeper.
_EDGE = -1
"""Stands for the character before a text's first, and after its last."""
_TOO_COMPLEX = "is too complex to enforce"


@dataclass(frozen=True)
class _Logic:
    every: bool
    """Whether all the terms must hold, or one."""
    terms: frozenset["_State"]


@dataclass(frozen=True)
class _Not:
    term: "_State"


_State = bool | Regex | _Logic | _Not
"""What the rest of a text must match."""


class Automaton:
    """Accepts the texts that match a regex as a whole. States are Brzozowski derivatives."""

    def __init__(self, parsed: Regex) -> None:
        sets = {node.ranges for node in nodes((*parsed, ANY_CHAR)) if isinstance(node, Chars)}
        members = defaultdict(list)
        self._cuts = sorted({cut for ranges in sets for a, b in ranges for cut in (a, b + 1)})
        bounds = [[cut for a, b in ranges for cut in (a, b + 1)] for ranges in sets]
        for first, after in zip(self._cuts, self._cuts[1:], strict=False):
            if first in ANY_CHAR:
                members[tuple(bisect_right(b, first) % 2 for b in bounds)].append(
                    (first, after - 1)
                )
        self._classes = {ranges[0][0]: ranges for ranges in members.values()}
        """Characters that the regex cannot tell apart, by the first of them."""
        self._class_at = {a: code for code, ranges in self._classes.items() for a, _ in ranges}
        self._behind = [node.chars for node in nodes(parsed) if isinstance(node, Behind)]
        self._start: tuple[_State, int] = (parsed, _EDGE)
        self._moves: dict[tuple[tuple[_State, int], int], tuple[_State, int]] = {}
        self._steps: dict[tuple[_State, int, int], _State] = {}
        self._pasts: dict[tuple[bool, ...], int] = {}

    def accepts(self, text: str) -> bool:
        at = self._start
        for char in text:
            cut = self._cuts[bisect_right(self._cuts, ord(char)) - 1]
            at = self._move(at, self._class_at.get(cut, 0))
        return self._after(*at, _EDGE) is True

    def plain(self) -> Regex:
        """An equal regex without look-around, found by eliminating one state after another."""
        moves, accepting = self._minimal()
        ranges: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        for state, targets in moves.items():
            for target, members in zip(targets, self._classes.values(), strict=True):
                if target in accepting or set(moves[target]) != {target}:
                    ranges[state, target] += members
        paths = _Paths()
        paths.add("start", 0, _Path())
        for (state, target), members in ranges.items():
            paths.add(state, target, _Path((union(members),), 1))
        for state in accepting:
            paths.add(state, "end", _Path())
        left = set(moves)
        while left:
            left.remove(state := min(left, key=paths.cost))
            paths.bypass(state)
        return paths.leaving["start"].get("end", _Path((Chars(()),))).regex

    def _move(self, at: tuple[_State, int], code: int) -> tuple[_State, int]:
        if (moved := self._moves.get((at, code))) is None:
            past = self._pasts.setdefault(tuple(code in chars for chars in self._behind), code)
            moved = self._moves[at, code] = (self._after(*at, code), past)
        return moved

    def _after(self, state: _State, past: int, code: int) -> _State:
        if isinstance(state, bool):
            return state
        if (after := self._steps.get((state, past, code))) is None:
            if isinstance(state, _Not):
                after = _negated(self._after(state.term, past, code))
            elif isinstance(state, _Logic):
                after = _joined(state.every, (self._after(t, past, code) for t in state.terms))
            else:
                after = _step(state, past, code)
            self._steps[state, past, code] = after
        return after

    def _minimal(self) -> tuple[dict[int, list[int]], set[int]]:
        """Each state's target for each class, and the states that accept. It starts at 0."""
        states, numbers, moves = [self._start], {self._start: 0}, []
        for at in states:
            targets = [self._move(at, code) for code in self._classes]
            for target in targets:
                if numbers.setdefault(target, len(states)) == len(states):
                    states.append(target)
            if len(states) > _MAX_STATES:
                raise RegexError(_TOO_COMPLEX)
            moves.append([numbers[target] for target in targets])
        accepts = [self._after(*at, _EDGE) is True for at in states]
        groups = [0] * len(states)
        while True:
            marks: dict[tuple[int, ...], int] = {}
            finer = [
                marks.setdefault((accept, *(groups[target] for target in row)), len(marks))
                for accept, row in zip(accepts, moves, strict=True)
            ]
            if finer == groups:
                merged = {group: list(mark[1:]) for mark, group in marks.items()}
                return merged, {group for mark, group in marks.items() if mark[0]}
            groups = finer


class _Path(NamedTuple):
    regex: Regex = ()
    size: int = 0
    depth: int = 0


class _Paths:
    """A graph whose edges are regexes."""

    def __init__(self) -> None:
        self.leaving: dict[int | str, dict[int | str, _Path]] = defaultdict(dict)
        self._entering: dict[int | str, dict[int | str, _Path]] = defaultdict(dict)

    def add(self, source: int | str, target: int | str, *steps: _Path) -> None:
        regex = tuple(node for step in steps for node in step.regex)
        size, depth = sum(step.size for step in steps), max(step.depth for step in steps)
        if other := self.leaving[source].get(target):
            regex = (Alternation((other.regex, regex)),)
            size, depth = size + other.size + 1, max(depth, other.depth) + 1
        if size > _MAX_NODES or depth > _MAX_DEPTH:
            raise RegexError(_TOO_COMPLEX)
        self.leaving[source][target] = self._entering[target][source] = _Path(regex, size, depth)

    def cost(self, state: int) -> int:
        """By how much the graph would grow without this state."""
        loop = self.leaving[state].get(state, _Path()).size
        into = [path.size for source, path in self._entering[state].items() if source != state]
        out = [path.size for target, path in self.leaving[state].items() if target != state]
        copies = sum(into) * (len(out) - 1) + sum(out) * (len(into) - 1)
        return copies + loop * (len(into) * len(out) - 1)

    def bypass(self, state: int) -> None:
        exits, entries = self.leaving.pop(state, {}), self._entering.pop(state, {})
        loop = entries.pop(state, _Path())
        if exits.pop(state, None):
            loop = _Path((Repeat(loop.regex, 0, None),), loop.size, loop.depth + 1)
        for target in exits:
            del self._entering[target][state]
        for source, before in entries.items():
            del self.leaving[source][state]
            for target, after in exits.items():
                self.add(source, target, before, loop, after)


def _step(state: Regex, past: int, code: int, seen: tuple[Regex, ...] = ()) -> _State:
    """What must match after the character `code`. At the end of the text, that is a bool."""
    if not state or state == (ANYTHING,):
        return bool(state) or code == _EDGE
    rest = state[1:]
    match state[0]:
        case Chars() as chars:
            return rest if code in chars else False
        case Alternation(options):
            return _joined(False, (_step(option + rest, past, code, seen) for option in options))
        case Behind(chars, negated):
            return (past in chars) != negated and _step(rest, past, code, seen)
        case Ahead(body, negated):
            ahead = _step((*body, ANYTHING), past, code)
            ahead = _negated(ahead) if negated else ahead
            return ahead is not False and _joined(True, [ahead, _step(rest, past, code, seen)])
        case Repeat(body, least, most):
            ways = [] if least else [_step(rest, past, code, seen)]
            if most != 0 and state not in seen:  # Or a body that can be empty loops for ever.
                again = Repeat(body, max(least - 1, 0), most and most - 1)
                ways.append(_step((*body, again, *rest), past, code, (*seen, state)))
            return _joined(False, ways)


def _negated(state: _State) -> _State:
    return not state if isinstance(state, bool) else _Not(state)


def _joined(every: bool, states: Iterable[_State]) -> _State:
    terms: set[_State] = set()
    for state in states:
        if state is (not every):
            return state
        if state is not every:
            terms |= state.terms if isinstance(state, _Logic) and state.every == every else {state}
    return _Logic(every, frozenset(terms)) if len(terms) > 1 else next(iter(terms), every)
