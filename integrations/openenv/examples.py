"""Small datasets that show the form of a row, and let a run be tried."""

from pathlib import Path
from typing import Any

from skyrl_agent.errors import UserError
from skyrl_agent.runs.atomic import atomic_path

_ROWS = 48
_HELD_OUT = 16
_THINGS = ("kettle", "ladder", "violin", "compass", "lantern", "anchor", "teapot", "saddle")
EXAMPLES = {
    "echo_env": (
        "Have the environment echo the label {word}-{number}.",
        "Send the environment a sentence about {number} {word}s.",
        "Send the environment the word {word}, written {number} times.",
    ),
    "coding_env": (
        "Print the sum of the squares from 1 to {number}, in Python.",
        "In Python, print the word {word} backwards, {number} times.",
        "Write Python that prints the first {number} multiples of 7.",
    ),
}


def write_examples(name: str, folder: Path) -> dict[Path, int]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows: list[dict[str, Any]] = []
    for index in range(_ROWS):
        row = {"data_source": "openenv", "env_class": "openenv", "env_name": name, "reset": {"seed": index}}
        if forms := EXAMPLES.get(name.replace("-", "_")):
            text = forms[index % len(forms)].format(word=_THINGS[index % len(_THINGS)], number=index // len(forms) + 2)
            rows.append({**row, "prompt": [{"role": "user", "content": text}]})
        else:
            rows.append(row)
    parts = {folder / "train.parquet": rows[:-_HELD_OUT], folder / "validation.parquet": rows[-_HELD_OUT:]}
    tables = {path: pa.Table.from_pylist(part) for path, part in parts.items()}
    try:
        for path, table in tables.items():
            if path.exists() and pq.read_table(path).to_pylist() != table.to_pylist():
                raise UserError(f"{path}: holds other rows, which would be lost. Remove it, or change --output_dir.")
        for path, table in tables.items():
            with atomic_path(path) as draft:
                pq.write_table(table, draft)
    except (OSError, ValueError) as error:
        raise UserError(f"{folder}: cannot be written: {error}. Change --output_dir.") from None
    return {path: len(part) for path, part in parts.items()}
