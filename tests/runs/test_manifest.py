from skyrl_agent.runs.episodes import episodes_path
from skyrl_agent.runs.manifest import journal_batches, stored_batches
from skyrl_agent.runs.resume import journal_path

PLAYED = [(0, "eval"), (2, "train"), (2, "eval"), (999_999, "train"), (1_000_000, "train")]


def test_batches_are_listed_in_the_order_of_play_and_other_files_are_not(tmp_path):
    assert stored_batches(tmp_path) == journal_batches(tmp_path) == []
    for listed, path_of in ((stored_batches, episodes_path), (journal_batches, journal_path)):
        for step, phase in reversed(PLAYED):
            path = path_of(tmp_path, step, phase)
            path.parent.mkdir(exist_ok=True)
            for name in (path.name, f".{path.name}.partial", f"{path.name}.bak", "settings.json"):
                path.with_name(name).touch()
        assert [(batch.step, batch.phase) for batch in listed(tmp_path)] == PLAYED
        assert [batch.path for batch in listed(tmp_path, "eval")] == [path_of(tmp_path, n, "eval") for n in (0, 2)]
