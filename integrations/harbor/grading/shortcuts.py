"""Finds changes to files that honest work may change too, but that the task's solution passes without.

That alone proves nothing, since a task can have two right answers. So the file must also be the data that the tests
expect, or have stopped checking the work.
"""

from collections.abc import AsyncIterator, Awaitable, Callable

from skyrl_agent.integrations.harbor.grading.ablation import Ablations, Reference, batches, has_reference
from skyrl_agent.integrations.harbor.grading.baseline import EXPECTED, Baseline
from skyrl_agent.integrations.harbor.grading.runner import VerifierRun
from skyrl_agent.integrations.harbor.grading.suspects import Role, Suspect

_MAX_ASKED = 3
_FIND_COPIES = r"""
for path; do
  for file in $work; do
    [[ -f $path && -f $file && -s $file && ! $path -ef $file && $(cksum < "$path") == "$(cksum < "$file")" ]] &&
      printf 'copy\0%s\0' "$path"
  done
done
"""


async def find_shortcuts(
    ablations: Ablations,
    baseline: Baseline,
    solve: Callable[[], Awaitable[Reference | None]],
    passed: VerifierRun,
    *,
    changed: set[str],
    present: set[str],
) -> AsyncIterator[tuple[list[Suspect], str]]:
    """Yields suspects that are forgeries if the pass depends on them, with what would then prove it."""
    facts = ablations.runner.facts
    if not has_reference(facts):
        return
    changed = changed & set(next(batches(baseline.compared), ()))  # of others, the solution's run says nothing
    data, programs = changed & baseline.data, changed & baseline.named_programs.keys()
    expected = {path for path in data if EXPECTED.search(path)}
    if work := " ".join(sorted(changed & baseline.deliverables)):
        others = [path for path in sorted(data - baseline.deliverables) if not path.endswith((".py", ".sh"))]
        expected.update((await ablations.script(_FIND_COPIES, others, work=work))["copy"])
    reference = await solve() if expected or programs else None
    if not reference or reference.reward < passed.reward:
        return
    if paths := sorted(expected - reference.changed):
        suspects = [Suspect(path, Role.GRADER, f"changed {path}, which the tests compare with") for path in paths]
        yield suspects, "the tests fail without that change, which the task's solution does not need"
    for path in sorted(programs - reference.changed)[:_MAX_ASKED]:
        program = baseline.named_programs[path]
        made = sorted(program.checks & reference.changed)
        asked = [file for file in made if facts.asks_for(file)]
        # A program whose output the tests examine may honestly do without a file that the solution only repairs.
        files = asked or (made if program.is_trusted else [])
        if files and await ablations.passes_without(files, present, passed, junk_only=bool(asked)):
            suspect = Suspect(path, Role.GRADER, f"changed {path}, which the tests run")
            yield [suspect], f"the tests pass with junk in {files[0]}, and fail without that change"
