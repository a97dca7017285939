"""A schema as the request gave it: the place of each part, and what its references point to."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from llguidance import LLMatcher

Schema = dict[str, Any]

_BASE = "https://schema.invalid/"
_RELATIVE_POINTER = re.compile(r"(\d+)(/.*)?")


class SchemaError(Exception):
    """Its message names a keyword and its place."""


class UnenforceableError(SchemaError):
    """The keyword may be well formed, but no grammar can be made of it."""


def compile_fault(schema: Schema) -> str:
    """Why llguidance refuses a schema, if it does."""
    return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema)))


class SchemaDocument:
    def __init__(self, root: Schema) -> None:
        self.root = root
        draft = re.search(r"draft-0([3467])|org/schema", str(root.get("$schema")))
        self.before_2019 = bool(draft)
        id_keyword = "id" if draft and draft[1] not in ("6", "7") else "$id"
        self._places: dict[int, tuple[Any, str | int, str]] = {}
        """Each list's and object's parent, its key there, and its base URI."""
        self._named: dict[str, Schema] = {_BASE: root}
        self._origins: dict[int, tuple[Schema, Schema, str]] = {}
        waiting: list[tuple[Any, Any, str | int, str]] = [(root, None, "", _BASE)]
        for node, parent, key, base in waiting:
            if isinstance(node, dict):
                is_ignored = draft and "$ref" in node and node is not root
                if isinstance(name := node.get(id_keyword), str) and not is_ignored:
                    self._named.setdefault(uri := urljoin(base, name).removesuffix("#"), node)
                    base = urldefrag(uri).url
                if isinstance(name := node.get("$anchor", node.get("$dynamicAnchor")), str):
                    self._named.setdefault(f"{base}#{name}", node)
            self._places[id(node)] = (parent, key, base)
            entries = node.items() if isinstance(node, dict) else enumerate(node)
            waiting += [(v, node, k, base) for k, v in entries if isinstance(v, dict | list)]

    def derived(self, schema: Schema, origin: Schema, keyword: str) -> Schema:
        """Notes that we wrote `schema` for a keyword of another, which errors then name."""
        self._origins[id(schema)] = (schema, origin, keyword)
        return schema

    def is_original(self, schema: Schema) -> bool:
        return id(schema) in self._places

    def place(self, schema: Schema, keyword: str) -> str:
        while id(schema) in self._origins:
            _, schema, keyword = self._origins[id(schema)]
        return f"{keyword} at #{self._pointer(schema)}"

    def error(self, schema: Schema, keyword: str, fault: str) -> SchemaError:
        return SchemaError(f"{self.place(schema, keyword)} {fault}")

    def get(self, schema: Schema, keyword: str, kind: Any, default: Any = None) -> Any:
        """A keyword's value. Null, as Go writes an empty list, counts as absent."""
        if (value := schema.get(keyword)) is None:
            return default
        if not isinstance(value, kind):
            raise self.error(schema, keyword, "is malformed")
        return value

    def schema(self, schema: Schema, keyword: str) -> Schema | bool:
        found: Schema | bool = self.get(schema, keyword, dict | bool, True)
        return found

    def schemas(self, schema: Schema, keyword: str) -> list[Schema | bool]:
        found: list[Schema | bool] = self.get(schema, keyword, list, [])
        self._check_schemas(found, schema, keyword)
        return found

    def named(self, schema: Schema, keyword: str) -> dict[str, Schema | bool]:
        """PHP writes an empty object as an empty list."""
        found = {} if schema.get(keyword) == [] else self.get(schema, keyword, dict, {})
        self._check_schemas(found.values(), schema, keyword)
        return found

    def items(self, schema: Schema) -> tuple[list[Schema | bool], Schema | bool | None]:
        """The schemas of the first items, and that of the rest if there is one."""
        older = isinstance(schema.get("items"), list)
        prefix, rest = ("items", "additionalItems") if older else ("prefixItems", "items")
        return self.schemas(schema, prefix), self.get(schema, rest, dict | bool)

    def count(self, schema: Schema, keyword: str) -> int | None:
        value = self.get(schema, keyword, int | float)
        if value is not None and (value < 0 or value % 1 != 0):
            raise self.error(schema, keyword, "is not a count")
        return value if value is None else int(value)

    def bounds(self, parts: Sequence[Schema], least: str, most: str) -> tuple[int, int | None]:
        """The tightest values of two keywords such as `minItems` and `maxItems`."""
        lows = [self.count(part, least) or 0 for part in parts if least in part]
        highs = [self.count(part, most) for part in parts if most in part]
        return max(lows, default=0), min((n for n in highs if n is not None), default=None)

    def target(self, schema: Schema, keyword: str) -> Any:
        reference, base = self.get(schema, keyword, str), self._places[id(schema)][2]
        if keyword != "$ref" and base != self._places[id(self.root)][2]:
            raise self.error(schema, keyword, "cannot be enforced under another $id")
        address, _, fragment = reference.partition("#")
        uri = urljoin(base, address) if address else base
        found = self._named.get(f"{uri}#{fragment}")
        # Schemas that are pasted into others keep their $id, yet mean the outer definitions.
        for start in (self._named.get(uri), None if address else self.root):
            for pointer in (unquote(fragment), fragment):
                found = _follow(start, pointer) if found is None else found
        if found is None and (relative := _RELATIVE_POINTER.fullmatch(reference)):
            steps = self._pointer(schema).split("/")[: -int(relative[1]) or None]
            found = _follow(self.root, "/".join(steps) + (relative[2] or ""))
        if not isinstance(found, dict | bool):
            raise self.error(
                schema, keyword, f"points to nothing in this schema: {reference[:200]}"
            )
        return found

    def _check_schemas(self, entries: Iterable[Any], schema: Schema, keyword: str) -> None:
        if not {dict, bool}.issuperset(map(type, entries)):
            raise self.error(schema, keyword, "is malformed")

    def _pointer(self, node: Any) -> str:
        parent, key, _ = self._places.get(id(node), (None, "", ""))
        step = str(key).replace("~", "~0").replace("/", "~1")
        return "" if parent is None else f"{self._pointer(parent)}/{step}"


def _follow(node: Any, pointer: str) -> Any:
    if not pointer:
        return node
    if isinstance(node, list):
        node = {str(index): entry for index, entry in enumerate(node)}
    if not isinstance(node, dict) or pointer[0] != "/":
        return None
    steps = pointer[1:].split("/")
    for count in range(1, len(steps) + 1):  # zod 3 escapes nothing, not even a slash.
        raw = "/".join(steps[:count])
        key = raw.replace("~1", "/").replace("~0", "~")
        if (found := _follow(node.get(key, node.get(raw)), pointer[len(raw) + 1 :])) is not None:
            return found
    return None
