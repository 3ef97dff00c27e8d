"""The training loop. Synchronous training is this loop with a staleness bound of 0.

    tasks ─► pipeline ─► groups ─► trainer.step ─► sync ─► engines ─► the episodes of later steps

Step N trains version N - 1 and makes version N. No weights are sent during an evaluation, so it measures one version.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from skyrl_agent.episode import Group
from skyrl_agent.evaluation import Evaluator
from skyrl_agent.milestones import Milestones
from skyrl_agent.pipeline import Pipeline
from skyrl_agent.rollout.draws import Draws
from skyrl_agent.rollout.generator import Generator
from skyrl_agent.rollout.schedule import Schedule
from skyrl_agent.runs.config import RunConfig
from skyrl_agent.runs.folder import RunFolder
from skyrl_agent.runs.metrics import Metrics, training_metrics
from skyrl_agent.runs.progress import Progress
from skyrl_agent.sync.protocol import WeightSync
from skyrl_agent.trainer.driver import Trainer


@dataclass(frozen=True)
class Loop:
    schedule: Schedule
    generator: Generator
    sync: WeightSync
    trainer: Trainer
    evaluator: Evaluator
    folder: RunFolder
    save_tokenizer: Callable[[Path], object]
    config: RunConfig
    progress: Progress
    draws: Draws | None = None
    """Dynamic sampling and the curriculum. By default each step trains on its batch of the schedule."""

    async def run(self) -> None:
        await self.trainer.while_alive(self._run())

    async def _run(self) -> None:
        evaluate = self.evaluator.run if self.evaluator.tasks else None
        curriculum = self.draws.curriculum if self.draws else None
        parts = (self.schedule, self.trainer, evaluate, self.folder, self.save_tokenizer, self.config, self.progress)
        milestones, start = Milestones(*parts, curriculum), self.trainer.version
        steps = range(start + 1, self.schedule.last_step + 1)
        evaluated = [step for step in (start, *steps) if milestones.owes_evaluation(step)]
        training = self.schedule.task_count(steps) * self.generator.group_size("train")
        self.progress.planned(start, self.schedule.last_step, training, len(evaluated) * self.evaluator.episode_count)

        self.generator.set_aside.tasks.update(self.folder.read_set_aside())
        if curriculum:
            curriculum.restore(self.folder.read_curriculum())
        self.progress.working("sending the weights to the engines")
        await self.sync.start(start)
        pipeline = Pipeline(self.schedule, self.generator, self.folder, self.config, self.progress, draws=self.draws)
        async with pipeline.running():
            try:
                await milestones.make_up_for(start)
                pipeline.release(start)
                for step in steps:
                    await self._train(step, pipeline)
                    await milestones.conclude(step)
            except (asyncio.CancelledError, Exception):
                pipeline.stop()
                await milestones.save_unsaved_steps()
                raise

    async def _train(self, step: int, pipeline: Pipeline) -> None:
        activity = self.generator.activity
        started, busy = time.monotonic(), activity.busy_seconds()
        groups = await pipeline.take(step)
        waited = time.monotonic() - started
        metrics: Metrics = {"epoch": self.schedule.epoch(step), "time/generate": waited}
        pipeline.start_ahead(step)
        with activity.paused() if getattr(self.sync, "takes_turns", False) else nullcontext():
            await self._update(step, groups, metrics | {"episodes/dropped": self.folder.dropped[step]})
        self.progress.working("sending the weights to the engines")
        updated = time.monotonic()
        with activity.paused():
            await self.sync.publish(step)
        pipeline.release(step)
        seconds = time.monotonic() - started
        idle: Metrics = {
            "idle/trainer": waited / seconds,
            "idle/engines": 1 - (activity.busy_seconds() - busy) / seconds,
        }
        self.folder.record(step, idle | {"time/sync": time.monotonic() - updated, "time/step": seconds})

    async def _update(self, step: int, groups: list[Group], metrics: Metrics) -> None:
        self.progress.working("updating the weights")
        started = time.monotonic()
        metrics = metrics | training_metrics(groups, self.trainer.version)
        if self.draws:
            metrics |= self.draws.metrics(step, groups)
            groups = list(filter(self.draws.trains, groups))
        await self.sync.before_update()
        try:
            await self.trainer.step(groups)
        finally:
            if self.trainer.version == step:  # even after a stop, weights that have moved on have their record
                self.folder.record(step, metrics | self.trainer.metrics | {"time/train": time.monotonic() - started})
