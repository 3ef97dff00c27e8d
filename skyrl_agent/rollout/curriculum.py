"""Lets the tasks rest that are always or never solved, for longer each time that they come back unchanged."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from pydantic import PositiveInt, model_validator

from skyrl_agent.episode import PASSING_REWARD, Group, Task
from skyrl_agent.rollout.schedule import Schedule
from skyrl_agent.schema import Section


class CurriculumConfig(Section):
    enabled: bool = False
    """Let tasks [rest](sampling.md#the-curriculum) while they are always or never solved."""
    solved_after: PositiveInt = 1
    """A task rests after this many groups in a row in which every episode passed, with the same reward."""
    unsolved_after: PositiveInt = 2
    """Likewise for groups in which none passed."""
    rest_epochs: PositiveInt = 2
    """The length of a first rest. It doubles each time that the task comes back unchanged."""
    max_rest_epochs: PositiveInt = 8
    """The longest rest."""

    @model_validator(mode="after")
    def _first_rest_is_allowed(self) -> Self:
        if self.rest_epochs > self.max_rest_epochs:
            raise ValueError(
                f"rest_epochs ({self.rest_epochs}) is above max_rest_epochs ({self.max_rest_epochs}). Change either."
            )
        return self


class Standing(NamedTuple):
    step: int
    streak: int
    """The uniform groups in a row up to `step`: above 0 if they passed, and below if not."""


class Curriculum:
    """Step N is drawn from what was known after step N - 1 - `lag`, however much more has ended by then."""

    def __init__(self, config: CurriculumConfig, schedule: Schedule, lag: int = 0) -> None:
        self._config = config
        self._schedule = schedule
        self._lag = lag
        self._standings: dict[str, list[Standing]] = {}

    def record(self, step: int, groups: Sequence[Group]) -> None:
        """Steps come in order. A group that mostly failed says nothing about its task, unless its rewards differ."""
        for group in groups:
            rewards, earlier = group.rewards, self._standings.get(group.task.id, [])
            if len(set(rewards)) > 1:
                streak = 0
            elif 2 * len(rewards) > len(group.episodes):
                before = earlier[-1].streak if earlier else 0
                streak = max(before, 0) + 1 if rewards[0] >= PASSING_REWARD else min(before, 0) - 1
            else:
                continue
            # If this step is never finished, the checkpoint of the one before must be able to draw it again.
            known = sum(standing.step < step - self._lag for standing in earlier)
            self._standings[group.task.id] = [*earlier[max(0, known - 1) :], Standing(step, streak)]

    def standing(self, task: Task, step: int) -> Standing:
        """As the draw of `step` sees it."""
        known = [standing for standing in self._standings.get(task.id, ()) if standing.step < step - self._lag]
        return known[-1] if known else Standing(0, 0)

    def returns_in(self, task: Task, step: int) -> int:
        """The epoch in which the task's latest rest is over. 0 if it has been given none."""
        config, (played, streak) = self._config, self.standing(task, step)
        repeats = abs(streak) - (config.solved_after if streak > 0 else config.unsolved_after)
        if repeats < 0:
            return 0
        return self._schedule.epoch(played) + min(config.rest_epochs << repeats, config.max_rest_epochs) + 1

    def is_resting(self, task: Task, step: int) -> bool:
        return self._schedule.epoch(step) < self.returns_in(task, step)

    def state(self, step: int) -> dict[str, list[Standing]]:
        """By task id, as it was after `step`, which is the last that was recorded or the one before."""
        return {task: [s for s in standings if s.step <= step] for task, standings in sorted(self._standings.items())}

    def restore(self, state: Mapping[str, Sequence[Sequence[int]]]) -> None:
        self._standings = {task: [Standing(*s) for s in standings] for task, standings in state.items()}
