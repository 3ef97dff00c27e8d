"""Writes episodes to parquet files, and reads them back."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from skyrl_agent.episode import Branch, Episode, Group, Limit, Phase, Task, Usage, Verdict
from skyrl_agent.errors import UserError
from skyrl_agent.runs.manifest import FORMAT_VERSION, check_version
from skyrl_agent.system.atomic import atomic_path
from skyrl_agent.system.redaction import redact
from skyrl_agent.tokens import Segment, TokenTree

_SEGMENT = pa.struct(
    [
        ("parent", pa.int32()),
        ("token_ids", pa.list_(pa.int32())),
        ("logprobs", pa.list_(pa.float32())),
        ("versions", pa.list_(pa.int32())),
        ("kept_ids", pa.list_(pa.list_(pa.int32()))),
    ]
)
_SCHEMA = pa.schema(
    [
        ("episode_id", pa.string()),
        ("task", pa.string()),
        ("task_id", pa.string()),
        ("instruction", pa.string()),
        ("step", pa.int32()),
        ("phase", pa.string()),
        ("outcome", pa.string()),
        ("reward", pa.float64()),
        ("limit", pa.string()),
        ("error", pa.string()),
        ("attempts", pa.int32()),
        ("seconds", pa.float64()),
        ("messages", pa.string()),
        ("token_tree", pa.list_(_SEGMENT)),
        ("verifier_output", pa.string()),
        ("tampering", pa.string()),
        ("files", pa.string()),
        ("calls", pa.int32()),
        ("prompt_tokens", pa.int64()),
        ("reply_tokens", pa.int64()),
        ("times", pa.map_(pa.string(), pa.float64())),
        ("filtered", pa.bool_()),
        ("tools", pa.string()),
        ("branches", pa.string()),
        ("tokens_withheld", pa.bool_()),
        ("rewards", pa.string()),
    ],
    metadata={"format_version": str(FORMAT_VERSION)},
)


def episodes_path(run_dir: Path, step: int, phase: Phase) -> Path:
    return run_dir / "episodes" / f"step_{step:06d}_{phase}.parquet"


def write_episodes(
    path: Path, groups: Sequence[Group], step: int, phase: Phase, filtered: Collection[str] = ()
) -> None:
    """Store a batch. `filtered` has the ids of the tasks whose groups were not trained on."""
    with atomic_path(path) as draft:
        rows = [
            row_of(episode) | {"step": step, "phase": phase, "filtered": group.task.id in filtered}
            for group in groups
            for episode in group.episodes
        ]
        pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), draft, compression="zstd")


def read_episodes(path: Path) -> Iterator[Episode]:
    try:
        table = pq.read_table(path)
        version = int((table.schema.metadata or {})[b"format_version"])
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{path}: cannot be read as episodes ({error}). Restore it, or move it away.") from None
    check_version(path, version)
    yield from map(episode_of, table.to_pylist())


def read_groups(path: Path) -> list[Group]:
    return [Group(task, list(episodes)) for task, episodes in groupby(read_episodes(path), lambda e: e.task)]


def episode_of(row: Mapping[str, Any]) -> Episode:
    """Rebuild an episode from its stored row. A column that was added to the format may be absent."""
    verdict = Verdict(row["reward"], row["limit"] and Limit(row["limit"]), row["error"], row["verifier_output"])
    verdict = replace(verdict, tampering=row.get("tampering"), files=json.loads(row.get("files", "{}")))
    verdict = replace(verdict, times=dict(row.get("times", ())), rewards=json.loads(row.get("rewards", "{}")))
    tree = TokenTree(map(_segment_of, row["token_tree"]))
    task = Task(row["task_id"], row["task"], row["instruction"])
    usage = None
    if row.get("calls") and not tree.segments:
        usage = Usage(row["calls"], row["prompt_tokens"], row["reply_tokens"])
    messages, tools = json.loads(row["messages"]), tuple(json.loads(row.get("tools", "[]")))
    episode = Episode(row["episode_id"], task, verdict, tree, messages, row["attempts"], row["seconds"], usage, tools)
    branches = tuple(
        Branch(own.get("messages", messages), tuple(own.get("tools", tools)), tuple(own["sampled"]))
        for own in json.loads(row.get("branches") or "[]")
    )
    return replace(episode, branches=branches, tokens_withheld=bool(row.get("tokens_withheld")))


def _segment_of(stored: Mapping[str, Any]) -> Segment:
    token_ids, logprobs, versions = (tuple(stored[name]) for name in ("token_ids", "logprobs", "versions"))
    return Segment(stored["parent"], token_ids, logprobs, versions, tuple(map(tuple, stored.get("kept_ids", ()))))


def redacted(episode: Episode) -> Episode:
    """A copy with no key in it. If the model read or wrote one, the copy has no tokens either, since they spell it."""
    said = [(episode.messages, episode.tools), *((own.messages, own.tools) for own in episode.branches)]
    if (hidden := redact(said)) != said:
        (messages, tools), *others = hidden
        pairs = zip(episode.branches, others, strict=True)
        episode = replace(
            episode,
            messages=messages,
            tools=tuple(tools),
            branches=tuple(Branch(texts[0], tuple(texts[1]), own.sampled) for own, texts in pairs),
            tree=TokenTree(),
            reported_usage=episode.usage,
            tokens_withheld=episode.tokens_withheld or bool(episode.tree.segments),
        )
    task, verdict = episode.task, episode.verdict
    texts: dict[str, Any] = redact(vars(verdict) | {"files": dict(verdict.files)})
    return replace(episode, task=Task(task.id, task.name, redact(task.instruction)), verdict=replace(verdict, **texts))


def stored_branches(episode: Episode) -> list[dict[str, Any]]:
    """Describe the branches for storing. The last leaves out its messages and tools, which are the episode's own."""
    earlier = [{"sampled": own.sampled, "messages": own.messages, "tools": own.tools} for own in episode.branches[:-1]]
    return earlier + [{"sampled": own.sampled} for own in episode.branches[-1:]]


def row_of(episode: Episode) -> dict[str, Any]:
    """The episode as it is stored, in a parquet file or the journal."""
    episode = redacted(episode)
    verdict = episode.verdict
    row = {
        "episode_id": episode.id,
        "task": episode.task.name,
        "task_id": episode.task.id,
        "instruction": episode.task.instruction,
        "outcome": episode.outcome,
        "reward": episode.reward,
        "limit": verdict.limit,
        "error": verdict.error,
        "attempts": episode.attempts,
        "seconds": episode.seconds,
        "messages": json.dumps(episode.messages),
        "token_tree": [{name: getattr(s, name) for name in _SEGMENT.names} for s in episode.tree.segments],
        "verifier_output": verdict.verifier_output,
        "tampering": verdict.tampering,
        "files": json.dumps(dict(verdict.files)),
        "rewards": json.dumps(dict(verdict.rewards)),
        "tools": json.dumps(list(episode.tools)),
        "branches": json.dumps(stored_branches(episode)),
        "tokens_withheld": episode.tokens_withheld,
        "times": list(verdict.times.items()),
        **asdict(episode.usage),
    }
    # An error may quote a lone surrogate that the model typed, and parquet holds only valid UTF-8.
    return {k: v.encode(errors="backslashreplace").decode() if isinstance(v, str) else v for k, v in row.items()}
