"""One request's beam search over a catalogue, apart from the model that gives the logprobs."""

from itertools import islice

import numpy as np
from numpy.typing import NDArray
from pydantic import StrictInt, TypeAdapter, ValidationError
from pydantic_core import to_json

from onward_protocol.arrays import F32, I32
from onward_protocol.beams import Indices, beam_step, best
from onward_protocol.errors import ProtocolError
from onward_protocol.recommendation import CatalogueSearch, RecommendedItems
from onward_worker.tasks.recommendation.catalogue import Catalogue, Nodes

_IDS = TypeAdapter(list[str | StrictInt])


class Beams:
    """It starts as one beam with no tokens, and has ended when it has no beams.

    Every beam leads to an item that is not excluded. An item that ends takes no beam's place.
    """

    def __init__(self, catalogue: Catalogue, search: CatalogueSearch) -> None:
        try:
            excluded = _IDS.validate_json(search.excluded)
        except ValidationError:
            raise ProtocolError("a search's excluded ids are not a JSON array of ids") from None
        self._catalogue, self._search, self._trie = catalogue, search, catalogue.trie
        self._excluded = catalogue.places_of(excluded)
        self._length, self._failed = 0, False
        self._ended, self._ended_scores = self._trie.root().take(np.arange(0)), np.zeros(0)
        self._scores = np.zeros(int(len(self._excluded) < len(catalogue)))
        self._branch(self._trie.root())

    def __len__(self) -> int:
        return len(self._scores)

    def candidates(self) -> tuple[Indices, I32]:
        """Each beam, in order, with each token that may follow it."""
        return self._beams, self._tokens

    def advance(self, logprobs: F32) -> tuple[Indices, I32]:
        """Takes each candidate's logprob. Returns the parent and the token of each new beam."""
        self._length += 1
        self._failed = not np.isfinite(logprobs).all()
        ending, longer = self._trie.split(self._nodes, self._length)
        may_go_on = self._has_items(longer) & (not self._failed)
        totals, kept = beam_step(self._scores, self._beams, logprobs, may_go_on, self._search.width)
        ends = np.flatnonzero(self._has_items(ending))
        scores = np.append(self._ended_scores, totals[ends])
        order = best(scores, self._search.count)
        self._ended = Nodes(*map(np.append, self._ended, ending.take(ends))).take(order)
        self._ended_scores = scores[order]
        if len(order) == self._search.count:  # A score only falls as its beam grows.
            kept = kept[totals[kept] > self._ended_scores[-1]]
        chosen = self._beams[kept], self._tokens[kept]
        self._scores = totals[kept]
        self._branch(longer.take(kept))
        return chosen

    def found(self) -> RecommendedItems:
        if self._failed:
            return RecommendedItems(b"[null]", np.full(1, np.nan, np.float32))
        excluded = set(self._excluded.tolist())
        items = (
            (self._catalogue.id_at(place), score)
            for start, stop, score in zip(*self._ended, self._ended_scores, strict=True)
            for place in range(start, stop)
            if place not in excluded
        )
        scores = dict(islice(items, self._search.count))
        return RecommendedItems(to_json(list(scores)), np.array(list(scores.values()), np.float32))

    def _branch(self, nodes: Nodes) -> None:
        beams, tokens, children = self._trie.children(nodes, self._length)
        kept = np.flatnonzero(self._has_items(children))
        self._beams, self._tokens, self._nodes = beams[kept], tokens[kept], children.take(kept)

    def _has_items(self, nodes: Nodes) -> NDArray[np.bool_]:
        excluded_before = self._excluded.searchsorted
        excluded = excluded_before(nodes.stops) - excluded_before(nodes.starts)
        return np.asarray(nodes.stops - nodes.starts > excluded)
