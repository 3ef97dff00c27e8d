"""Makes a task's trials from one reading of it.

For each trial Harbor checks every path of the task and hashes all its files twice, on the event loop. For even a tiny
task that is a third of what an episode costs in Python. It has no public way to pass a task that is loaded already, so
this does what `Trial.create` does; test_known_tasks.py fails if the two come to differ.
"""

import copy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, override

from harbor.models.job.lock import TaskLock, TrialLock, build_trial_lock
from harbor.models.task.task import Task
from harbor.models.trial.config import TaskConfig, TrialConfig
from harbor.tasks.client import TaskDownloadResult
from harbor.trial.multi_step import MultiStepTrial
from harbor.trial.network_policy import TrialNetworkPlan
from harbor.trial.single_step import SingleStepTrial
from harbor.trial.trial import Trial, check_trial_config
from harbor.utils.logger import logger


@dataclass
class _Hashes:
    checksum: str | None = None
    lock: TaskLock | None = None


class KnownTask(Task):
    def __init__(self, base: TrialConfig, folder: Path) -> None:
        super().__init__(folder, base.extra_instruction_paths, extra_instructions=base.extra_instructions)
        self.hashes = _Hashes()  # shared with its copies
        self.file_filter.is_excluded = cache(self.file_filter.is_excluded)  # type: ignore[method-assign]
        for warning in check_trial_config(self.config, base.environment, base.verifier):
            logger.warning("Task %s: %s", self.name, warning)

    @property
    @override
    def checksum(self) -> str:
        self.hashes.checksum = self.hashes.checksum or super().checksum
        return self.hashes.checksum

    def trial(self, config: TrialConfig) -> Trial:
        Trial._resolve_agent_skills(config)
        task = copy.copy(self)
        task.config = self.config.model_copy(deep=True)  # a sandbox writes its overrides into it
        found = TaskDownloadResult(path=self.task_dir, download_time_sec=0, cached=True)
        return (_MultiStep if self.has_steps else _SingleStep)(config, _task=task, _task_download_result=found)


class _HashedOnce(Trial):
    task: KnownTask

    @override
    def _write_trial_lock(self) -> TrialLock:
        hashes = self.task.hashes
        if hashes.lock is None:
            lock = super()._write_trial_lock()
            hashes.lock = lock.task
            return lock
        # Only of a package does Harbor take the hash on trust.
        packaged = self.config.model_copy(update={"task": TaskConfig(name="known/task", ref=hashes.lock.digest)})
        lock = build_trial_lock(trial_config=packaged, task_download_result=self._task_download_result)
        lock.task = hashes.lock
        self.paths.lock_path.write_text(lock.model_dump_json(indent=4, exclude_none=True))
        return lock


class _KeptOffline(Trial):
    @override
    def _network_plan(self, *args: Any, **kwargs: Any) -> TrialNetworkPlan:
        """Harbor would open a closed network to an installed agent's model. One that has a route needs none."""
        agent = self.agent
        if getattr(agent, "has_route", False):
            self.agent = None  # type: ignore[assignment]
        try:
            return super()._network_plan(*args, **kwargs)
        finally:
            self.agent = agent


class _SingleStep(_HashedOnce, _KeptOffline, SingleStepTrial):
    pass


class _MultiStep(_HashedOnce, _KeptOffline, MultiStepTrial):
    pass
