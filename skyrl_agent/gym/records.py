"""Reads the records of a parquet, JSON Lines or JSON file, one at a time."""

import glob
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from skyrl_agent.errors import UserError
from skyrl_agent.locations import BUNDLED, BUNDLED_PREFIX

type Record = dict[str, Any]

FOLDERS = {
    "gsm8k": "gsm8k",
    "dapo": "dapo",
    "text2sql": "sql",
    "searchr1": "searchR1",
    "livecodebench": "lcb",
    "llm-judge": "gsm8k_llm_judge",
}
"""Where each recipe looks for its data under ~/data, as SkyRL's scripts do."""
_DECODER = json.JSONDecoder(strict=False)  # a tab that was typed into a string is no mistake
_GAP = re.compile(r"[\s,\ufeff\x1a]*")  # files that were joined keep their byte-order marks


def files_of(source: str) -> list[Path]:
    """`source` is a file, a pattern with `*`, or a bundled sample."""
    if source.startswith(BUNDLED_PREFIX):
        samples = {f"{BUNDLED_PREFIX}{path.parent.name}/{path.stem}": path for path in BUNDLED.glob("*/*.jsonl")}
        if source not in samples:
            names = sorted(name for name in samples if not name.endswith("/corpus"))
            raise UserError(f"{source} is no sample for text environments. Use one of {', '.join(names)}.")
        return [samples[source]]
    path = Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111  (a link keeps its folder)
    if os.path.isdir(path):  # noqa: PTH112  (it never raises)
        inside = sorted(file.name for ending in ("parquet", "jsonl", "json") for file in path.glob(f"*.{ending}"))
        example = f"{source.rstrip('/')}/{inside[0]}" if inside else "train.jsonl"
        raise UserError(f"{source} is a folder, and a text environment reads files of rows. Name one, as in {example}.")
    if os.path.lexists(path):
        return [path]
    if found := sorted(glob.glob(str(path))):  # noqa: PTH207
        return [Path(name) for name in found]
    recipe = next((name for name, folder in FOLDERS.items() if path.parent.parts[-2:] == ("data", folder)), None)
    fix = f"Run `skyrl-agent tasks prepare-text {recipe}`" if recipe else "Give a parquet or JSON Lines file"
    raise UserError(f"{source} does not exist. {fix}.")


def read_records(path: Path) -> Iterator[tuple[str, Record]]:
    """Each record with its place, for messages. The contents tell the format. Raises UserError."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
        for place, value in _parquet(path) if start == b"PAR1" else _text(path, is_packed=start[:2] == b"\x1f\x8b"):
            if not isinstance(value, dict):
                raise UserError(f'{path}, {place}: is not an object. Write each row as {{"prompt": ...}}.')
            yield f"{path}, {place}", without_nulls(value)
    except UnicodeError:
        raise UserError(f"{path} is neither parquet nor UTF-8 text. Save it as JSON Lines, in UTF-8.") from None
    except (OSError, EOFError, zlib.error, RecursionError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path} cannot be read: {cause}. Check its permissions, or get it again.") from None


def without_nulls(value: Any) -> Any:
    """Parquet gives each row every field that any row has."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            batches = pq.ParquetFile(file).iter_batches(batch_size=16)  # one row may hold 100 MB of test cases
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"row {number}", row
    except pa.ArrowException as error:
        raise UserError(f"{path} cannot be read as parquet: {str(error).rstrip('.')}. Get it again.") from None


def _text(path: Path, *, is_packed: bool) -> Iterator[tuple[str, Any]]:
    with gzip.open(path) if is_packed else path.open("rb") as binary:
        encoding = json.detect_encoding(binary.peek(4)[:4])
        with io.TextIOWrapper(binary, encoding) as file:
            for line, value in _values(path, file):
                if isinstance(value, list):
                    yield from ((f"row {number}", item) for number, item in enumerate(value, 1))
                else:
                    yield f"line {line}", value


def _values(path: Path, file: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file, 1):
        if line.strip():
            try:
                yield number, _DECODER.decode(line)
            except ValueError:
                yield from _loose_values(path, line + file.read(), number)


def _loose_values(path: Path, text: str, first_line: int) -> Iterator[tuple[int, Any]]:
    """Values that span lines or share one."""
    position, counted, line = 0, 0, first_line
    while (gap := _GAP.match(text, position)) and (position := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            at = first_line - 1 + error.lineno
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}" + f" of line {at}" * (at > line)
            raise UserError(
                f"{path}, line {line}: is not JSON ({cause}). Give each line one object, with plain double quotes and "
                "no comments, and double each backslash."
            ) from None
        yield line, value
