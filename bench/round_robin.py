"""The `onward` command, with replicas that take turns whatever they have cached."""

from onward.cli import main
from onward.engine.prefixes import Prefix
from onward.engine.routing import Place, Router


def choose(self: Router, prefixes: list[Prefix], places: list[Place]) -> Place:
    return min(places, key=lambda place: place.last_turn)


if __name__ == "__main__":
    Router.choose = choose  # type: ignore[method-assign]
    main()
