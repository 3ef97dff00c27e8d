"""`skyrl-agent tasks prepare`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from skyrl_agent.cli.text import printable
from skyrl_agent.errors import RunError, UserError

if TYPE_CHECKING:
    from skyrl_agent.integrations.harbor.prepare.extraction import Summary

_MOST_WORKERS = 8  # beyond that, they wait for the one process that reads and renames


def prepare(
    dataset: Annotated[
        str, typer.Option(help="A hub dataset as OWNER/NAME, a parquet file, or a folder of shards or of tasks.")
    ],
    output_dir: Annotated[
        str | None, typer.Option("--output_dir", "--output-dir", metavar="DIR", help="[default: ~/data/harbor/NAME]")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub dataset.")] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help=f"Processes that unpack. [default: one a core, up to {_MOST_WORKERS}]")
    ] = None,
    max_task_mb: Annotated[float, typer.Option(help="Refuse a task that unpacks to more than this.")] = 1024,
    bake_test_tools: Annotated[
        bool, typer.Option("--bake-test-tools", help="Move the downloads of each tests/test.sh into its Dockerfile.")
    ] = False,
) -> None:
    """Extract a dataset into task folders. Run it again to do what is missing. Exits with 1 if a row is refused."""
    if not max_task_mb > 0:
        raise UserError(f"--max-task-mb is {max_task_mb:g}. Give a size above 0.")
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from skyrl_agent.integrations.harbor.prepare import extraction

    console = Console(stderr=True)
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
    line = bar.add_task("tasks", start=False)

    def show(done: int, total: int) -> None:
        if not done:  # only now, since a download has a bar of its own
            bar.start()
            bar.start_task(line)
        bar.update(line, completed=done, total=total)

    try:
        summary = extraction.prepare(
            dataset,
            Path(os.path.expanduser(output_dir)) if output_dir else None,  # noqa: PTH111
            revision=revision,
            workers=workers or min(os.cpu_count() or 1, _MOST_WORKERS),
            max_task_mb=max_task_mb,
            bake_test_tools=bake_test_tools,
            tell=lambda text: console.out(printable(text), highlight=False),
            progress=show,
        )
    finally:
        if bar.live.is_started:
            bar.stop()
    _report(summary)


def _report(summary: "Summary") -> None:
    from skyrl_agent.integrations.harbor.prepare.baking import MOVED, NO_DOWNLOADS

    counts = ", ".join(f"{count} {outcome}" for outcome, count in summary.rows.most_common())
    print(printable(f"{summary.output}: {counts}"))
    if summary.baking:
        moved, clean = summary.baking[MOVED], summary.baking[NO_DOWNLOADS]
        left = summary.baking.total() - moved - clean
        print(f"test scripts: {moved} moved their downloads to the image, {clean} had none, {left} left alone")
        for reason, count in summary.baking.most_common():
            if reason not in (MOVED, NO_DOWNLOADS):
                print(printable(f"  {count}: {reason}"))
    if summary.others:
        print(
            f"The folder also holds {summary.others} that an earlier run wrote and this one did not. They stay as they "
            "were, with that run's options, and training on the folder includes them."
        )
    if refused := summary.rows["refused"]:
        raise RunError(f"{refused} refused, as named above. The rest are ready.")
