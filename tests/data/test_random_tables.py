"""A random table, in any dialect, gives the clean table's examples or a question whose answers lead to them."""

import csv
import io
import json
from random import Random

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith import InputError
from bertsmith.data.questions import Question
from support.reading import as_csv, as_jsonl, as_windows_csv, as_xlsx, dataset, texts
from support.samples import write

WORDS = ["soup", "was", "cold,", "late;", "kind", 'a "fresh"', "bread", "12", "total", "菜很好吃", "and", "never"]
NAMES = [("text", "label"), ("Review", "Sentiment"), ("评论", "标签"), ("Satz", "Klasse"), None]
CLASSES = [["good", "bad"], ["0", "1", "2"], ["好", "差"], ["-1", "1"], ["card_lost", "top_up", "off topic"]]
SIDE_COLUMNS = {
    "id": lambda random, row: row + 1,
    "date": lambda random, row: f"2024-{random.randint(1, 12):02}-{random.randint(1, 28):02}",
    "shop": lambda random, row: ["north", "south", "east"][row % 3],
    "empty": lambda random, row: "",
}
MARKERS = ["", "NA", "NULL", "nan", "#N/A"]


def random_table(random):
    """The task, the examples, and the rows and the header of a table that has them."""
    task = random.choice(["classify", "regress", "multilabel"])
    classes = random.choice(CLASSES)
    sides = random.sample(sorted(SIDE_COLUMNS), random.randint(0, 2))
    examples, rows = [], []
    for row in range(random.randint(20, 40)):
        text = " ".join(random.choices(WORDS, k=random.randint(4, 12))) + random.choice([".", "!", " too"])
        cell = label = classes[row % len(classes)]
        if task == "regress":
            cell = label = (
                random.choice([random.randint(10, 500) / 4, random.randint(1, 40) + 0.5]) if row else 0.25
            )
        elif task == "multilabel":
            label = tuple(random.sample(["late", "rude", "wrong item"], 1 + row % 2))
            cell = ", ".join(label)
        if task != "multilabel" and random.random() < 0.05:
            cell = random.choice(MARKERS)
        else:
            examples.append(((text,), label))
        rows.append([text, cell, *(SIDE_COLUMNS[name](random, row) for name in sides)])
    names = random.choice(NAMES)
    order = random.sample(range(len(rows[0])), len(rows[0]))
    header = names and [[*names, *sides][column] for column in order]
    return task, examples, [[cells[column] for column in order] for cells in rows], header


def as_people_save_it(random, rows, header):
    """With a title, other letter case, blank lines, and rows of bare separators."""
    top = [["Survey of May"], []] * random.randint(0, 1)
    if header:
        top.append([random.choice([str, str.upper, "{} ".format])(name) for name in header])
    middle = random.randrange(len(rows))
    return [
        *top,
        *rows[:middle],
        *[[]] * random.randint(0, 1),
        *rows[middle:],
        *[[""] * len(rows[0])] * random.randint(0, 2),
    ]


def with_decimal_commas(rows):
    return [[str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in cells] for cells in rows]


def as_parquet(records):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([{k: str(v) for k, v in own.items()} for own in records]), buffer
    )
    return buffer.getvalue()


GRIDS = {
    "a.csv": as_csv,
    "excel.csv": lambda rows: "\ufeff" + as_windows_csv(rows),
    "quoted.csv": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL),
    "german.csv": lambda rows: as_windows_csv(with_decimal_commas(rows), ";"),
    "bars.csv": lambda rows: as_csv(rows, "|"),
    "a.tsv": lambda rows: as_csv(rows, "\t"),
    "unicode.txt": lambda rows: as_windows_csv(with_decimal_commas(rows), "\t"),
    "a.xlsx": lambda rows: as_xlsx(a=rows),
}
RECORDS = {"a.jsonl": as_jsonl, "a.json": json.dumps, "a.parquet": as_parquet}


def outcomes(read, path, options, depth=0):
    """What the file gives at once, or else after each way of answering its questions."""
    try:
        yield read(path, **options)
    except Question as question:
        assert question.answers and depth < 5, question
        for answer in question.answers:
            assert not answer.items() <= options.items(), question
            yield from outcomes(read, path, options | answer, depth + 1)
    except InputError:
        if not depth:  # a wrong answer may well lead to an error
            raise


@pytest.mark.parametrize("name", [*GRIDS, *RECORDS])
@settings(max_examples=40)
@given(seed=st.integers(0, 2**32))
def test_a_table_gives_the_clean_result_or_a_question(tmp_path, name, seed):
    random = Random(seed)
    task, examples, rows, header = random_table(random)
    if name in GRIDS:
        path = write(tmp_path / name, GRIDS[name](as_people_save_it(random, rows, header)))
    else:
        names = header or [f"c{column}" for column in range(len(rows[0]))]
        path = write(tmp_path / name, RECORDS[name]([dict(zip(names, cells, strict=True)) for cells in rows]))
    assert (task, examples) in [(data.task, data.examples) for data in outcomes(dataset, path, {})]

    is_text = (cell for cells in rows for cell in cells if str(cell).endswith((".", "!", " too")))
    # An empty row of a sheet keeps its place among the inputs.
    assert list(is_text) in [list(filter(None, found)) for found in outcomes(texts, path, {})]
