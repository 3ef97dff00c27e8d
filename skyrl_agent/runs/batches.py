"""Lists the batches of episodes in a run folder, by their names alone. It imports nothing slow."""

import os
import re
from pathlib import Path
from typing import NamedTuple, cast

from skyrl_agent.episode import Phase

_STORED = re.compile(r"step_(?P<step>[0-9]{1,9})_(?P<phase>train|eval)\.parquet")
_JOURNAL = re.compile(r"(?P<phase>train|eval)_(?P<step>[0-9]{1,9})")


class Batch(NamedTuple):
    """The episodes of one step and phase."""

    step: int
    phase: Phase
    entry: os.DirEntry[str]
    """Not a Path, which would double the cost of the viewer's look at thousands of them."""

    @property
    def path(self) -> Path:
        return Path(self.entry)


def stored_batches(run_dir: Path, phase: Phase | None = None) -> list[Batch]:
    """The parquet files, in the order of play."""
    return _batches(run_dir / "episodes", _STORED, phase)


def journal_batches(run_dir: Path, phase: Phase | None = None) -> list[Batch]:
    """The journal's folders, in the order of play."""
    return _batches(run_dir / "journal", _JOURNAL, phase)


def order_of_play(step: int, phase: Phase) -> tuple[int, bool]:
    """A step's evaluation comes after its training."""
    return step, phase == "eval"


def _batches(folder: Path, form: re.Pattern[str], phase: Phase | None) -> list[Batch]:
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return []
    batches = [
        Batch(int(match["step"]), cast("Phase", match["phase"]), entry)
        for entry in entries
        if (match := form.fullmatch(entry.name)) and phase in (None, match["phase"])
    ]
    return sorted(batches, key=lambda batch: (order_of_play(batch.step, batch.phase), batch.entry.name))
