from hypothesis import given
from hypothesis import strategies as st

from shardline.records import store
from shardline.records.datasets import SPLITS
from shardline.table.examples import Example, Examples, content_id

NUMBERS = st.integers(-(2**63), 2**63 - 1) | st.sampled_from([-129, -128, 127, 128, 32768])
ROWS = st.builds(
    lambda **fields: Example(**fields),
    path=st.text(),
    id=st.sampled_from(["", "ab" + "0" * 30]) | st.binary().map(content_id),
    label=st.text(max_size=2),
    split=st.sampled_from(["", *SPLITS]),
    size=NUMBERS,
    location=st.binary(max_size=3),
    phash=NUMBERS,
    user_values=st.tuples(st.text(max_size=2)),
)


@given(st.lists(ROWS, max_size=8))
def test_rows_come_back_as_they_went_in_also_from_the_stored_table(rows):
    table = Examples.collect(rows, ["note"])
    assert list(table) == rows
    assert list(Examples.read("root", "file", table.encode())) == rows


def test_a_table_of_several_batches_keeps_its_rows_together():
    count = store.BATCH_ROWS + 300
    table = Examples.collect(Example(str(n), label=str(n // 200), size=n) for n in range(count))
    stored = Examples.read("root", "file", table.encode(table.numbers("size")[::-1]))
    assert [(row.path, row.label, row.size) for row in stored] == [
        (str(n), str(n // 200), n) for n in reversed(range(count))
    ]
