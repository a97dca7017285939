"""The `onward` command, with replicas that take turns whatever they have cached."""

from onward.cli import main
from onward.engine.routing import Prefix, ReplicaRouter, Target


def choose(self: ReplicaRouter, prefixes: list[Prefix], targets: list[Target]) -> Target:
    return min(targets, key=lambda target: target.last_turn)


if __name__ == "__main__":
    ReplicaRouter.choose = choose  # type: ignore[method-assign]
    main()
