"""Bytes stored for each turn of a Terminus-2 episode, in a long episode and in a short one."""

import argparse
import asyncio
import tempfile
from pathlib import Path

from benchmarks.episodes import Ours, Script, command, terminus_reply
from benchmarks.measuring import report
from skyrl_agent.episode import Group
from skyrl_agent.runs.episodes import write_episodes
from skyrl_agent.runs.resume import Journal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs="+", default=[10, 20, 40, 80])
    turns = sorted(parser.parse_args().turns)
    with tempfile.TemporaryDirectory() as folder:
        sizes = asyncio.run(_sizes(Path(folder), turns))
    short, long = (sizes[count]["journal"] / count for count in (turns[0], turns[-1]))
    report(long, short, "journal bytes a turn", by_turns=sizes)


async def _sizes(folder: Path, turns: list[int]) -> dict[int, dict[str, int]]:
    ours = Ours(folder, Script([terminus_reply(command(turn), 0.1) for turn in range(turns[-1])]))
    sizes = {}
    for count in turns:
        episode = await ours.play_one(count)
        parquet, journal = folder / f"{count}.parquet", folder / f"journal-{count}"
        write_episodes(parquet, [Group(episode.task, [episode])], 1, "train")
        await Journal(journal).add(episode, 0)
        sizes[count] = {
            "tokens": sum(len(segment.token_ids) for segment in episode.tree.segments),
            "parquet": parquet.stat().st_size,
            "journal": sum(path.stat().st_size for path in journal.iterdir()),
        }
    return sizes
