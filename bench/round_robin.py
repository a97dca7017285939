"""The `onward` command, with replicas that take turns whatever they have cached."""

from onward.cli import main
from onward.engine.routing import Prefix, Router, Target


def choose(self: Router, prefixes: list[Prefix], targets: list[Target]) -> Target:
    return min(targets, key=lambda target: target.last_turn)


if __name__ == "__main__":
    Router.choose = choose  # type: ignore[method-assign]
    main()
