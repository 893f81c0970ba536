import csv
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewardcli.corpus.records import writer
from rewardcli.corpus.records.reader import read_records
from rewardcli.corpus.records.record import TextOptions

SUFFIXES = [".jsonl", ".json", ".csv", ".tsv", ".parquet"]
NANOSECONDS = 1700000000123456789
COLUMNS = {
    "time": pa.array([NANOSECONDS, 1, None], pa.timestamp("ns")),
    "times": pa.array([[{"at": 1}], [], None], pa.list_(pa.struct({"at": pa.time64("ns")}))),
    "vector": pa.array([[0.1], [0.2], [float("inf")]], pa.list_(pa.float32())),
    "year": pa.array([1, 2, 3], pa.int16()),
    "hash": pa.array([2**63 + 5, 1, 0], pa.uint64()),
    "tags": pa.array([[("a", 1)], [], [("b", 2)]], pa.map_(pa.string(), pa.int32())),
    "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
    "price": pa.array([Decimal("1.10"), None, Decimal("3.00")], pa.decimal128(9, 2)),
    "bytes": pa.array([b"\xff", b"", None], pa.large_binary()),
}


def fields_in(path):
    with read_records(path, TextOptions()) as records:
        return [record.fields for record in records]


def write(path, *lots, score=None):
    """Returns the notes."""
    with writer.writing_records(path, overwrite=True) as output:
        for lot in lots:
            output.write(lot, [] if score is None else [score] * len(lot))
    return output.notes


def strict(text):
    return json.loads(text, parse_constant=pytest.fail, parse_float=Decimal)


@pytest.mark.parametrize("scores", [[0.5, 0.0, 1.0], [0.5, None, 1.0], [None] * 3])
def test_parquet_keeps_each_columns_type_and_values(tmp_path, scores):
    table = pa.table(COLUMNS | {"far": pa.array([0, 10**8, 1], pa.date32())}, metadata={"a": "b"})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    with writer.writing_records(tmp_path / "b.parquet") as output:
        output.write(fields_in(tmp_path / "a.parquet"), scores, [s is not None for s in scores])
    old, new = (pq.read_table(tmp_path / name) for name in ("a.parquet", "b.parquet"))
    kept = old.filter([score is not None for score in scores])
    assert new.schema == old.schema.append(pa.field("score", pa.float64())) and not output.notes
    assert new.schema.metadata[b"a"] == b"b"
    assert new["kind"].to_pylist() == kept["kind"].to_pylist()
    assert new.drop_columns(["score", "kind"]).equals(kept.drop_columns("kind"))
    assert new["score"].to_pylist() == [score for score in scores if score is not None]


def test_parquet_becomes_valid_json_with_every_digit(tmp_path):
    pq.write_table(pa.table(COLUMNS), tmp_path / "a.parquet")
    [note] = write(tmp_path / "b.json", fields_in(tmp_path / "a.parquet"))
    first, _, last = strict((tmp_path / "b.json").read_text())
    assert (first["time"], first["hash"]) == ("2023-11-14 22:13:20.123456789", 2**63 + 5)
    assert first["times"] == [{"at": "00:00:00.000000001"}]
    assert last["vector"] == [None] and "1 such value is null" in note


def test_parquet_files_with_other_columns_share_an_output(tmp_path):
    required = pa.schema([pa.field("a", pa.int16(), nullable=False), ("b", pa.string())])
    pq.write_table(pa.table({"a": [1], "b": ["x"]}, required), tmp_path / "1.parquet")
    pq.write_table(pa.table({"b": [2], "c": [3]}), tmp_path / "2.parquet")
    lot = [*fields_in(tmp_path / "1.parquet"), *fields_in(tmp_path / "2.parquet"), {"c": 0.5}]
    write(tmp_path / "b.parquet", lot)
    found = pq.read_table(tmp_path / "b.parquet").to_pydict()
    assert found == {"a": [1, None, None], "b": ['"x"', "2", None], "c": [None, 3, 0.5]}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_json_keeps_numbers_that_a_float_would_round(tmp_path, name):
    record = '{"at": 1700000000.123456789, "far": 1e400, "text": "NaM"}'
    indented = "[" + record.replace(", ", ",\n  ") + ',\n{"x": [NaN]}]'
    (tmp_path / name).write_text(indented if name == "a.json" else record + '\n{"x": [NaN]}')
    write(tmp_path / "b.jsonl", fields_in(tmp_path / name), score=1.0)
    found = list(map(strict, (tmp_path / "b.jsonl").read_text().splitlines()))
    assert found == [strict(record) | {"score": 1}, {"x": [None], "score": 1}]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_late_fields_are_kept_even_if_they_have_the_scores_name(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(writer, "_ROW_GROUP_BYTES", 1)
    late = {"text": "b", "new": "c", "Score": "d", "reward_score": "e"}
    [note] = write(tmp_path / f"a{suffix}", [{"text": "a"}], [], [late], score=0.5)
    first, last = map(dict, fields_in(tmp_path / f"a{suffix}"))
    assert float(first["reward_score_2"]) == float(last.pop("reward_score_2")) == 0.5
    assert last == late and not first.get("new") and "'reward_score_2'" in note


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    ("first", "later", "found"),
    [
        (1, 0.5, None),
        (None, "a", None),
        ([], ["a"], None),
        (1, 2**63 + 5, None),
        ({"x": 1}, {"x": 1, "y": 2}, [{"x": 1, "y": None}, {"x": 1, "y": 2}]),
        ("a", 1, ['"a"', "1"]),
        ([0.5], [True], ["[0.5]", "[true]"]),
        (2**60 + 1, 0.5, [str(2**60 + 1), "0.5"]),
        (-1, 2**63, ["-1", str(2**63)]),
        ({}, {}, ["{}", "{}"]),
        ("a", "\ud800", ['"a"', '"\\ud800"']),
    ],
)
def test_a_parquet_column_widens_or_else_holds_json(tmp_path, together, first, later, found):
    records = [{"a": first}, {"a": later}]
    notes = write(tmp_path / "a.parquet", *([records] if together else zip(records)))
    assert pq.read_table(tmp_path / "a.parquet")["a"].to_pylist() == (found or [first, later])
    assert bool(notes) == bool(found and isinstance(found[0], str))


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("a=", max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=4,
)


@given(st.lists(st.lists(values, min_size=1, max_size=2), min_size=1, max_size=3))
def test_no_json_value_is_changed_by_parquet(tmp_path, lots):
    def filled(value):
        """Parquet does not tell an absent key from a null, and JSON text has no infinity."""
        if isinstance(value, dict):
            return {k: filled(v) for k, v in value.items() if filled(v) is not None}
        if isinstance(value, list):
            return list(map(filled, value))
        return (
            None
            if value in (float("inf"), float("-inf"))
            else (value, isinstance(value, bool))
            if value is not None
            else None
        )

    notes = write(tmp_path / "a.parquet", *([{"a": value} for value in lot] for lot in lots))
    found = pq.read_table(tmp_path / "a.parquet")["a"].to_pylist()
    found = [text and json.loads(text) for text in found] if notes else found
    assert filled(found) == filled([value for lot in lots for value in lot])


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_a_spreadsheet_runs_no_cell_or_header(tmp_path, suffix):
    live, harmless = ["=1+1", "+1", "-1+1", "@SUM(1)", "\t=A1"], ["a=1", "-1.5e-3", -2]
    [note] = write(tmp_path / f"a{suffix}", [{"=name": value} for value in live + harmless])
    with (tmp_path / f"a{suffix}").open(newline="") as file:
        cells = [cell for [cell] in csv.reader(file, delimiter="\t" if suffix == ".tsv" else ",")]
    assert cells == [*(f"'{text}" for text in ["=name", *live]), *map(str, harmless)]
    assert "6 cells" in note and "JSONL, JSON and Parquet" in note


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_a_record_with_no_fields_gets_its_score_as_valid_json(tmp_path, suffix):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{}\n{ }\n')
    write(path := tmp_path / f"b{suffix}", fields_in(tmp_path / "a.jsonl"), score=0.5)
    assert fields_in(path) == [{"text": "a", "score": 0.5}, {"score": 0.5}, {"score": 0.5}]
