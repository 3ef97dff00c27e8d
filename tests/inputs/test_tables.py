import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from skyrl_agent.errors import UserError
from skyrl_agent.inputs.tables import is_table, read_table

ROWS = [{"id": "007", "text": 'Café, "two"\r\nlines'}, {"id": "1,5"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def parquet():
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(ROWS), sink)
    return sink.getvalue().to_pybytes()


FILES = {
    "a.jsonl": LINES,
    "lines.json": LINES,
    "list.json": json.dumps(ROWS, indent=1).encode(),
    "a.parquet": parquet(),
    "a.csv": 'id,text\r\n007,"Café, ""two""\r\nlines"\r\n"1,5",\r\n'.encode(),
    "excel.CSV": 'id;text;\r\n007;"Café, ""two""\r\nlines";\r\n1,5;;\r\n;;\r\n'.encode("utf-8-sig"),
    "a.tsv": 'id\ttext\n007\t"Café, ""two""\r\nlines"\n1,5\n'.encode(),
}
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows_compressed_or_not(tmp_path, name, suffix):
    (path := tmp_path / (name + suffix)).write_bytes(COMPRESSORS[suffix](FILES[name]))
    assert is_table(path)
    assert [row for _, row in read_table(path)] == ROWS


@pytest.mark.parametrize("suffix", list(COMPRESSORS)[1:])
def test_a_damaged_archive_is_refused_and_not_read_in_part(tmp_path, suffix):
    whole = COMPRESSORS[suffix](LINES * 50)
    for data in (whole[:-9], whole[:12] + b"\xff" * 40):
        (path := tmp_path / f"a.jsonl{suffix}").write_bytes(data)
        with pytest.raises(UserError, match="cannot be read"):
            list(read_table(path))


def test_a_list_that_pandas_wrote_into_a_cell_becomes_json(tmp_path):
    (tmp_path / "a.csv").write_text(",messages\n0,\"[{'role': 'user', 'content': None}]\"\n")
    assert [row for _, row in read_table(tmp_path / "a.csv")] == [{"messages": '[{"role": "user", "content": null}]'}]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('a,b\n1,"x\ny"\n1,2,3\n', "line 4: is not CSV .it has 3 cells, and line 1 names 2 columns"),
        ('a,b\n1,"open\n2,3\n', "line 2: is not CSV"),
        ("a,a\n1,2\n", "line 1: has two columns named a"),
        ("a\n\"[{'x': 1}\n {'x': 2}]\"\n", "line 2: the cell that starts"),
        ("PK\x03\x04", "is a zip archive or a spreadsheet"),
    ],
)
def test_a_bad_csv_file_is_refused_with_its_line(tmp_path, text, said):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=said):
        list(read_table(tmp_path / "a.csv"))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_in_another_encoding_is_refused_with_the_fix(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("text\nCafé\n", encoding=encoding)
    with pytest.raises(UserError, match=r"a\.csv is neither parquet nor UTF-8 text\. Save it as CSV, in UTF-8"):
        list(read_table(tmp_path / "a.csv"))
