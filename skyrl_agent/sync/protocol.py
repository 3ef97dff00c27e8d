"""What the loop asks of weight sync."""

from typing import Protocol


class WeightSync(Protocol):
    """The loop calls `start` once, then `before_update` and `publish` around each update. Each raises RunError.

    Requests may be running at any of those times, and must go on afterwards.
    """

    async def start(self, version: int) -> None:
        """Prove that the path works, and leave the engines serving the trainer's weights as `version`."""

    async def before_update(self) -> None:
        """Give the trainer its memory back, where it takes turns with the engines."""

    async def publish(self, version: int) -> None:
        """Leave every engine serving the trainer's weights as `version`, checked, with no cache of older ones."""


def takes_turns(sync: WeightSync) -> bool:
    """Whether the engines stand still during an update. A sync says so with the optional `takes_turns = True`."""
    return bool(getattr(sync, "takes_turns", False))
