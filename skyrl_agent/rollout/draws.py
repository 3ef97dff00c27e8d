"""Which tasks a step plays and which groups it trains on: the schedule, less what rests, plus what fills the batch.

A step's candidates are in an order that is fixed before it starts. Each group that is filtered out starts the next one.
So whichever ends first, the step plays the shortest run of its candidates that fills the batch, and not a group more.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from skyrl_agent.algorithms.config import DynamicSamplingConfig
from skyrl_agent.episode import Group, Task
from skyrl_agent.rollout.curriculum import Curriculum
from skyrl_agent.rollout.schedule import Schedule, shuffled


@dataclass(frozen=True)
class Draws:
    schedule: Schedule
    sampling: DynamicSamplingConfig = field(default_factory=DynamicSamplingConfig)
    curriculum: Curriculum | None = None

    @property
    def filters(self) -> bool:
        return self.sampling.type == "filter"

    @property
    def batch_size(self) -> int:
        return min(self.schedule.batch_size, len(self.schedule.tasks))

    def candidates(self, step: int) -> list[Task]:
        """The step starts with the first `batch_size`. There is at least one, and none comes twice."""
        tasks = self.schedule.batch(step)
        if self.filters:
            own = {task.id for task in tasks}
            others = shuffled(self.schedule.tasks, f"{self.schedule.seed}/step {step}")
            tasks += [task for task in others if task.id not in own]
        if curriculum := self.curriculum:
            awake = [task for task in tasks if not curriculum.is_resting(task, step)]
            tasks = awake or [min(tasks, key=lambda task: curriculum.returns_in(task, step))]
        batches = self.sampling.max_sample_batches
        return tasks[: batches * self.batch_size] if batches > 0 else tasks

    def trains(self, group: Group) -> bool:
        """By the rewards as they were given, before any shaping. Failed episodes have none."""
        return not self.filters or len(set(group.rewards)) > 1

    def tasks_after(self, done: int) -> Iterator[Task]:
        """Those that the later steps are likely to play, in order, each once."""
        if not self.filters:
            yield from self.schedule.tasks_after(done)
            return
        seen: set[str] = set()
        for step in range(done + 1, self.schedule.last_step + 1):
            likely = Draws(self.schedule, self.sampling).candidates(step)[: 2 * self.batch_size]
            yield from (task for task in likely if task.id not in seen)
            seen.update(task.id for task in likely)
            if len(seen) == len(self.schedule.tasks):
                return

    def metrics(self, step: int, groups: Sequence[Group]) -> dict[str, float | None]:
        """`groups` is all that the step played."""
        metrics: dict[str, float | None] = {}
        if self.filters:
            kept = [group for group in groups if self.trains(group)]
            metrics |= {
                "filter/groups_kept": len(kept),
                "filter/groups_dropped": len(groups) - len(kept),
                "filter/groups_missing": self.batch_size - len(kept),
                "filter/reward_mean": fmean(reward for group in kept for reward in group.rewards) if kept else None,
            }
        if curriculum := self.curriculum:
            played = {group.task.id for group in groups}
            resting = [task for task in self.schedule.tasks if curriculum.is_resting(task, step)]
            solved = sum(curriculum.standing(task, step).streak > 0 for task in resting)
            skipped = sum(task.id not in played for task in self.schedule.batch(step))
            metrics |= {
                "curriculum/resting_solved": solved,
                "curriculum/resting_unsolved": len(resting) - solved,
                "curriculum/episodes_skipped": skipped * len(groups[0].episodes),
                "curriculum/revisited": sum(curriculum.returns_in(group.task, step) > 0 for group in groups),
            }
        return metrics
