"""The training loop. Synchronous training is this loop with a staleness bound of 0.

    tasks ─► pipeline ─► groups ─► trainer.step ─► sync ─► engines ─► the episodes of later steps

Step N trains version N - 1 and makes version N. Its records are written before its checkpoint, and its export and
evaluation after: a resumed run finds everything up to the checkpoint, and can make up for the rest. No weights are
sent during an evaluation, so it measures one version.
"""

import asyncio
import time
from asyncio import run_coroutine_threadsafe
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skyrl_agent.episode import Group
from skyrl_agent.evaluation import Evaluator
from skyrl_agent.pipeline import Pipeline
from skyrl_agent.rollout.draws import Draws
from skyrl_agent.rollout.generator import Generator
from skyrl_agent.rollout.schedule import Schedule
from skyrl_agent.runs.atomic import atomic_path, written
from skyrl_agent.runs.config import RunConfig
from skyrl_agent.runs.folder import RunFolder
from skyrl_agent.runs.metrics import Metrics, training_metrics
from skyrl_agent.runs.progress import Progress
from skyrl_agent.sync.protocol import WeightSync
from skyrl_agent.trainer.driver import Trainer

type _Await = Callable[[Coroutine[Any, Any, None]], None]
"""Lets a thread wait for work on the event loop."""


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
        start = self.trainer.version
        steps = range(start + 1, self.schedule.last_step + 1)
        evaluated = [step for step in (start, *steps) if self._owes_evaluation(step)]
        training = self.schedule.task_count(steps) * self.generator.group_size("train")
        self.progress.planned(start, self.schedule.last_step, training, len(evaluated) * self.evaluator.episode_count)

        self.generator.set_aside.tasks.update(self.folder.read_set_aside())
        if self.draws and self.draws.curriculum:
            self.draws.curriculum.restore(self.folder.read_curriculum())
        self.progress.working("sending the weights to the engines")
        await self.sync.start(start)
        pipeline = Pipeline(self.schedule, self.generator, self.folder, self.config, self.progress, draws=self.draws)
        async with pipeline.running():
            try:
                await self._make_up_for(start)
                pipeline.release(start)
                for step in steps:
                    await self._train(step, pipeline)
                    await self._conclude(step)
            except (asyncio.CancelledError, Exception):
                pipeline.stop()
                if self._has_unsaved_steps():
                    await self._save(self.trainer.version, "checkpoint", self._checkpoint)
                raise

    async def _make_up_for(self, start: int) -> None:
        is_exported = start >= self.schedule.last_step or self.schedule.is_due(start, self.config.hf_save_interval)
        if is_exported and self.folder.has(start, "time/train") and not self.folder.has_export(start):
            await self._save(start, "export", self._export)
        if self._owes_evaluation(start):
            await self.evaluator.run(start)
            self.progress.recorded(self.folder.metrics[-1])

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

    async def _conclude(self, step: int) -> None:
        if self.schedule.is_due(step, self.config.ckpt_interval):
            await self._save(step, "checkpoint", self._checkpoint)
        if self.schedule.is_due(step, self.config.hf_save_interval):
            await self._save(step, "export", self._export)
        if self._owes_evaluation(step):
            await self.evaluator.run(step)
        self.progress.recorded(self.folder.metrics[-1])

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

    async def _save(self, step: int, kind: str, write: Callable[[_Await], None]) -> None:
        loop, started = asyncio.get_running_loop(), time.monotonic()
        self.progress.working(f"saving the {kind}")
        await written(write, lambda work: run_coroutine_threadsafe(work, loop).result())
        self.folder.record(step, {f"time/{kind}": time.monotonic() - started})

    def _checkpoint(self, wait_for: _Await) -> None:
        step, curriculum = self.trainer.version, self.draws.curriculum if self.draws else None
        standings = curriculum.state(step) if curriculum else None
        self.folder.add_checkpoint(step, lambda draft: wait_for(self.trainer.save(draft)), standings)

    def _export(self, wait_for: _Await) -> None:
        with atomic_path(self.folder.export_path(self.trainer.version)) as draft:
            wait_for(self.trainer.export(draft))
            self.save_tokenizer(draft)

    def _has_unsaved_steps(self) -> bool:
        """Whether the weights are exactly those of the last recorded step, and newer than the last checkpoint."""
        latest = self.folder.checkpoints.latest()
        is_recorded = self.folder.has(self.trainer.version, "time/train") and self.trainer.can_save
        return is_recorded and self.trainer.version > (latest.step if latest else 0)

    def _owes_evaluation(self, step: int) -> bool:
        if not self.evaluator.tasks or self.folder.has(step, "eval/episodes"):
            return False
        if step == self.trainer.version and not self.folder.metrics:
            return self.config.eval_before_train
        return self.config.eval_interval > 0 and self.schedule.is_due(step, self.config.eval_interval)
