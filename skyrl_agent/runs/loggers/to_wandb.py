"""Weights & Biases.

Its history only grows, and a step's figures come at several times. So the curves are drawn over our `step`, and
W&B's own `_step` numbers the entries of a list that the run folder keeps. What a server lacks is the list's tail.
"""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import wandb

from skyrl_agent.runs.loggers.destination import DEFAULT_PROJECT, LoggedRun, Row, abandon, unsent


class WandbRun:
    def __init__(self, run: LoggedRun) -> None:
        self._logged, self._state = run, run.state("wandb")
        self._entries: list[Row] = self._state.setdefault("entries", [])
        self._sent = {(entry["step"], key) for entry in self._entries for key in entry}
        self._run = wandb.init(
            id=self._state["run_id"],
            resume="allow",
            project=re.sub(r"[/\\#?%:]", "-", run.project or os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT)[:128],
            name=run.name,
            job_type=run.command,
            dir=run.folder,
            settings=_settings(),
        )
        self._run.config.update(run.config, allow_val_change=True)
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        self._next = 0 if self._run.disabled else self._run.step
        self.send(())
        if self._run.offline:  # this start's folder has it all, and to sync two would send the steps twice
            for earlier in run.folder.glob(f"wandb/offline-run-*-{self._state['run_id']}*"):
                if not earlier.samefile(Path(self._run.dir).parent):
                    shutil.rmtree(earlier)

    def send(self, rows: Sequence[Row]) -> None:
        if new := [{"step": step, **figures} for step, figures in unsent(rows, self._sent)]:
            # A server may be ahead of a folder that was restored from a copy, and drops a number that it has had.
            self._entries += [{}] * (self._next - len(self._entries)) + new
            self._logged.store("wandb", self._state)
            self._sent.update((entry["step"], key) for entry in new for key in entry)
        for entry in self._entries[self._next :]:
            if entry:
                self._run.log(dict(entry), step=self._next, commit=True)
            self._next += 1

    def close(self, *, has_finished: bool) -> None:
        self._run.finish(exit_code=0 if has_finished else 1)
        wandb.teardown()


def _give_up() -> None:
    """Called from the client's thread. A client that has stopped sending would otherwise go on taking figures."""
    abandon("it has stopped taking this run's figures")


def _settings() -> wandb.Settings:
    """Only the metrics and the config leave the machine. The system monitor would also ask a cloud for metadata."""
    return wandb.Settings(
        console="off",
        silent=True,
        stop_on_fatal_error=True,
        stop_fn=_give_up,
        save_code=False,
        disable_code=True,
        disable_git=True,
        sagemaker_disable=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
    )
