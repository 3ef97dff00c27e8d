"""What a run tells whoever is watching it."""

from collections.abc import Callable

from skyrl_agent.episode import Episode, Phase
from skyrl_agent.runs.metrics import Metrics


class Progress:
    """Shows nothing. A display overrides what it needs."""

    def working(self, activity: str) -> None:
        """Something other than episodes has begun."""

    def planned(self, done_steps: int, last_step: int, training_episodes: int, evaluation_episodes: int) -> None:
        """The run will play this many more episodes."""

    def playing(self, step: int, phase: Phase, episodes: int, in_flight: Callable[[], int]) -> None:
        """A batch of episodes has begun."""

    def resized(self, episodes: int) -> None:
        """The batch, and so the run, has this many episodes more than was said. Below 0, it has fewer."""

    def played(self, episode: Episode) -> None:
        """One of them has ended."""

    def recorded(self, metrics: Metrics) -> None:
        """A step has ended."""
