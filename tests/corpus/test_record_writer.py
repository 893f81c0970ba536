import pyarrow.parquet as pq
import pytest

from rewardcli import OutputError
from rewardcli.corpus.records import writer


def written(path, *lots):
    with writer.writing_records(path) as write:
        for lot in lots:
            write(lot)
    return pq.read_table(path).to_pylist()


def test_parquet_columns_come_from_more_than_the_first_lot(tmp_path):
    records = [{"url": None, "weight": 1}, {"url": "a", "weight": 0.5, "new": [1]}]
    found = written(tmp_path / "a.parquet", records[:1], [], records[1:])
    assert found == [records[0] | {"new": None}, records[1]]
    assert pq.ParquetFile(tmp_path / "a.parquet").num_row_groups == 1


def test_later_row_groups_may_lack_values(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_ROW_GROUP_BYTES", 1)
    first = {"a": 0.5, "b": ["x"]}
    found = written(tmp_path / "a.parquet", [first], [{"b": [], "a": 2}], [{"a": 1.5}])
    assert found == [first, {"a": 2, "b": []}, {"a": 1.5, "b": None}]
    assert pq.ParquetFile(tmp_path / "a.parquet").num_row_groups == 3


@pytest.mark.parametrize(
    ("first", "later"), [("a", 1), ({"x": 1}, {"x": 1, "y": 2}), (1, 0.5), (None, "a")]
)
def test_a_value_that_its_parquet_column_would_change_is_refused(
    tmp_path, monkeypatch, first, later
):
    monkeypatch.setattr(writer, "_ROW_GROUP_BYTES", 1)
    with pytest.raises(OutputError, match="one type in each column"):
        written(tmp_path / "a.parquet", [{"id": 1, "a": first}], [{"id": 2, "a": later}])
    assert not list(tmp_path.iterdir())
