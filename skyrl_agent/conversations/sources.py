"""Finds the conversations that `data.train_data` names, and keeps those worth imitating."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from skyrl_agent.conversations.conversation import Conversation
from skyrl_agent.conversations.rows import conversation_of, parsed, read_lines, read_parquet
from skyrl_agent.conversations.trajectories import conversation_of_trajectory
from skyrl_agent.episode import Phase
from skyrl_agent.errors import UserError
from skyrl_agent.locations import expanded
from skyrl_agent.runs.batches import Batch, stored_batches
from skyrl_agent.runs.manifest import read_manifest

logger = logging.getLogger(__name__)

_TRAJECTORY = re.compile(r"trajectory(?:\.cont-\d+)?\.json")
_SUFFIXES = (".parquet", ".jsonl", ".json")
# Those of a Harbor job, or of a dataset.
_SETTINGS = ("config.json", "lock.json", "result.json", "dataset_info.json", "dataset_infos.json")
_KINDS = "a run folder, Harbor trajectories, or conversations in .parquet, .jsonl or .json files"


def load_conversations(sources: Sequence[str], min_reward: float | None) -> list[Conversation]:
    """Raises UserError, also if none is left."""
    kept: list[Conversation] = []
    left_out, copies = Counter[str](), Counter[str]()
    for conversation in (found for source in sources for found in _read_source(source)):
        if not conversation.replies:
            left_out["failed, tampered or have no reply"] += 1
        elif min_reward is not None and conversation.reward is not None and conversation.reward < min_reward:
            left_out[f"scored below data.min_reward ({min_reward:g})"] += 1
        else:
            copies[conversation.id] += 1
            kept.append(replace(conversation, id=f"{conversation.id}-{copies[conversation.id]}"))
    reasons = "; ".join(f"{count} {reason}" for reason, count in left_out.items())
    if not kept:
        raise UserError(f"there is nothing to imitate: {reasons or 'the files are empty'}. Give other data.")
    if left_out:
        logger.warning("Imitating %d conversation(s). Left out: %s.", len(kept), reasons)
    return kept


def _read_source(source: str) -> Iterator[Conversation]:
    path = expanded(source)
    try:
        if not (files := list(_files_in(path)) if path.is_dir() else [path] * path.exists()):
            raise UserError(f"{source}: {'holds no conversations' if path.exists() else 'not found'}. Give {_KINDS}.")
        for file in files:
            yield from _read_file(file)
    except OSError as error:
        raise UserError(f"{error.filename or source}: cannot be read: {error.strerror or error}.") from None


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in folder.walk():
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if "run.json" in names:
            folders.clear()
            yield from episode_files(parent)
        elif "config.json" in names and {"agent", "steps"} & set(folders):  # a trial: its other files are logs
            folders.clear()
            yield from sorted(path for path in parent.glob("**/agent/*.json") if _TRAJECTORY.fullmatch(path.name))
        else:
            wanted = (
                name for name in names if name[0] != "." and name.lower().endswith(_SUFFIXES) and name not in _SETTINGS
            )
            yield from (parent / name for name in sorted(wanted))


def episode_files(run_dir: Path, phase: Phase | None = None, steps: Collection[int] = ()) -> list[Path]:
    """A training run's evaluations stay held out, unless `phase` asks for them."""
    batches = stored_batches(run_dir, phase) if phase else _usual_batches(run_dir)
    return [batch.path for batch in batches if not steps or batch.step in steps]


def _usual_batches(run_dir: Path) -> list[Batch]:
    if read_manifest(run_dir / "run.json").get("identity", {}).get("command") != "eval":
        return stored_batches(run_dir, "train")
    own = stored_batches(run_dir, "eval")
    later = [batch for inner in sorted(run_dir.glob("evals/*")) for batch in stored_batches(inner, "eval")]
    if own and later:
        logger.warning("%s holds later evaluations, which are not read. Name it too to use them.", run_dir / "evals")
    return own or later


def _read_file(path: Path) -> Iterator[Conversation]:
    if path.suffix.lower() == ".parquet":
        yield from read_parquet(path)
    elif path.suffix.lower() == ".jsonl":
        yield from read_lines(path)
    elif path.suffix.lower() != ".json":
        raise UserError(f"{path}: is not a kind of file that can be imitated. Give {_KINDS}.")
    elif isinstance(content := parsed(str(path), path.read_bytes()), list):
        yield from (conversation_of(f"{path}, item {number}", row) for number, row in enumerate(content, 1))
    elif isinstance(content, dict) and "steps" in content:
        yield conversation_of_trajectory(path, content)
    else:
        yield conversation_of(str(path), content)
