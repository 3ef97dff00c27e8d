"""Writes a recipe's public dataset as rows in SkyRL's form."""

import json
import re
import tarfile
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from skyrl_agent.errors import RunError, UserError
from skyrl_agent.gym.archives import unpack_corpus, unpack_databases
from skyrl_agent.gym.public import DATASETS, OnHub, Public
from skyrl_agent.gym.records import FOLDERS, Record, files_of, read_records
from skyrl_agent.integrations.harbor.prepare.hub import snapshot
from skyrl_agent.locations import expanded
from skyrl_agent.runs.atomic import atomic_path


def prepare(
    recipe: str,
    output_dir: str | None,
    given: Mapping[str, str],
    archive: str | None,
    *,
    rows_only: bool,
    max_rows: int | None,
) -> Iterator[str]:
    """Yields a line for each thing that it has written. `given` has local files, by split."""
    if recipe not in DATASETS:
        raise UserError(f"{recipe} has no public dataset. Give one of {', '.join(DATASETS)}.")
    dataset = DATASETS[recipe]
    folder = expanded(output_dir or f"~/data/{FOLDERS[recipe]}")
    if archive and (rows_only or not dataset.archive):
        raise UserError("--archive is for text2sql and searchr1, without --rows-only. Leave it out.")
    packed = files_of(archive)[0] if archive else None
    local = {split: files_of(source) for split, source in given.items()}
    inputs = {path.resolve() for paths in local.values() for path in paths}
    if same := [split for split in local if (folder / f"{split}.parquet").resolve() in inputs]:
        raise UserError(f"{folder / same[0]}.parquet would be overwritten as it is read. Give another --output_dir.")
    written: list[Record] = []
    try:
        for split in local or dataset.splits:
            paths = local.get(split) or _downloaded(dataset.splits[split])
            rows, left_out = _converted(dataset, paths, folder, max_rows)
            rows = [row | {"extra_info": {"split": split, "index": index}} for index, row in enumerate(rows)]
            reasons = "".join(f"; left out {count} {reason}" for reason, count in left_out.items() if count)
            yield _write(folder / f"{split}.parquet", rows) + reasons
            if split == "validation":
                yield from _write_each_source(folder, rows)
            written += rows
        if dataset.archive and (packed or not (rows_only or local)):
            yield _unpacked(recipe, packed or _downloaded(dataset.archive)[0], written, folder)
    except OSError as error:
        raise UserError(
            f"{error.filename or folder}: {error.strerror or error}. Mend that, and run this again."
        ) from None


def _downloaded(place: OnHub) -> list[Path]:
    name, pattern = place
    if paths := sorted(snapshot(name, None, [pattern]).glob(pattern)):
        return paths
    raise RunError(f"{name} no longer has {pattern}. Download it yourself, and give --train and --validation.")


def _converted(
    dataset: Public, paths: Sequence[Path], folder: Path, max_rows: int | None
) -> tuple[list[Record], Counter[str]]:
    """DAPO's files hold each problem many times, and some with two different answers."""
    by_prompt: dict[str, list[Record]] = defaultdict(list)
    left_out, first_problem = Counter[str](), ""
    for place, record in (found for path in paths for found in read_records(path)):
        if len(by_prompt) == max_rows:
            break
        try:
            row = dataset.convert(record, folder)
        except (UserError, KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}, only {', '.join(record)}." if isinstance(error, KeyError) else error
            first_problem = first_problem or f"{place}: {cause}"
            left_out[f"that cannot be used (first, {first_problem})"] += 1
            continue
        versions = by_prompt[json.dumps([row["prompt"], row.get("db_id"), row.get("data_source")])]
        if row in versions:
            left_out["repeated"] += 1
        else:
            versions.append(row)
    left_out["whose answers disagree"] = sum(len(versions) for versions in by_prompt.values() if len(versions) > 1)
    rows = [versions[0] for versions in by_prompt.values() if len(versions) == 1]
    if not rows:
        problem = first_problem or f"{paths[0]} has no rows to keep."
        raise UserError(f"{problem}\nGive a file with the columns of {dataset.splits['train'][0]}.")
    return rows, left_out


def _write(path: Path, rows: list[Record]) -> str:
    with atomic_path(path) as draft:
        pq.write_table(pa.Table.from_pylist(rows), draft, compression="zstd")
    return f"{path}: {len(rows)} row(s)"


def _write_each_source(folder: Path, rows: list[Record]) -> Iterator[str]:
    """So that an evaluation can score them apart."""
    sources: dict[str, list[Record]] = defaultdict(list)
    for row in rows:
        sources[re.sub(r"[^\w-]", "_", row.get("data_source", ""))[:64]].append(row)
    for name, own in sources.items() if len(sources) > 1 else ():
        yield _write(folder / f"validation-{name}.parquet", own)


def _unpacked(recipe: str, archive: Path, rows: list[Record], folder: Path) -> str:
    try:
        return unpack_databases(archive, rows, folder) if recipe == "text2sql" else unpack_corpus(archive, folder)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        raise UserError(f"{archive} cannot be unpacked: {error}. Get it again.") from None
