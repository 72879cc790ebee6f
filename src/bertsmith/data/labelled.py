"""Labelled rows, from files or from memory, with their labels in the form that their task needs."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from bertsmith.data.files import data_files
from bertsmith.data.formats.prose import Prose
from bertsmith.data.frames import files_or_rows, table_in_memory
from bertsmith.data.labels.checks import check_outcome
from bertsmith.data.labels.examples import KnownLabels, Reader, listed_texts, reader_class
from bertsmith.data.labels.values import type_of_labels
from bertsmith.data.opening import in_its_own_form, open_data_file, open_files_as_one
from bertsmith.data.skipped import note_skipped
from bertsmith.data.tables.roles import Roles, find_roles
from bertsmith.data.tables.table import FOOT_ROWS, Row, Table, looks_like_totals
from bertsmith.errors import InputError
from bertsmith.files.paths import Stamp
from bertsmith.labels import ColumnSchema, Example, PairsDataset, Place
from bertsmith.labels import Dataset as Dataset
from bertsmith.notes import counted, note, warn
from bertsmith.options import Paths, ReadOptions, Rows
from bertsmith.search.judgements import BeirFolder, Judgements, read_judgements
from bertsmith.task_table import LabelKind, label_kind

_NO_LABEL = "rows with no label"


def is_for_search(data: Dataset) -> bool:
    """Whether these are queries with their documents, and no labels."""
    return data.examples[0].label is None and data.task in ("similarity", "classify")


def judgements_of(data: Dataset) -> Judgements:
    return data.judgements or Judgements.of_pairs(data.name, data.examples, data.negatives)


def read_beir(beir: BeirFolder, options: ReadOptions) -> Dataset:
    """Its training split."""
    judgements = read_judgements(beir, beir.judgements_file("train"), options)
    used = sorted({number for query in judgements.queries for number in (*query.grades, *query.negatives)})
    texts = dict(zip(used, judgements.documents.texts(used), strict=True))
    examples = []
    negatives = {}
    for query in judgements.queries:
        wrong = tuple(texts[number] for number in query.negatives)
        for number in query.grades:
            examples.append(Example((query.text, texts[number]), None))
            if wrong:
                negatives[examples[-1].texts] = wrong
    layout = ColumnSchema("similarity", sides=2)
    return PairsDataset(
        judgements.name, "similarity", examples, layout, negatives=negatives, beir=beir, judgements=judgements
    )


def read_dataset(
    data: Paths | Rows | None,
    rows: Rows | None,
    options: ReadOptions,
    schema: ColumnSchema,
    known: KnownLabels = KnownLabels(),  # noqa: B008 (immutable)
    keeps_places: bool = False,
) -> Dataset:
    if (data is None) == (rows is None):
        raise InputError("Give either files or rows=, and not both.")
    paths, rows = files_or_rows(data) if rows is None else (None, rows)
    if rows is not None:
        table_of_rows = in_its_own_form(table_in_memory(rows), options, schema, True)
        return _read_table(table_of_rows, options, schema, known, keeps_places, keeps_types=True)
    if beir := BeirFolder.find(paths):
        raise InputError(
            f"{beir.folder} is a BEIR folder, which has queries and documents and no labels. "
            "It is for `bertsmith search` and `evaluate`, and for `finetune` with the task similarity or classify."
        )
    files = data_files(paths or [])
    if table := open_files_as_one(files, options, labelled=True):
        return _read_table(table, options, schema, known, keeps_places)

    parts: list[Dataset] = []
    for path in files:
        with Stamp.of(path).unchanged():
            parts.append(_read_file(path, options, parts[0].layout if parts else schema, known, keeps_places))
    if len({part.examples[0].label is None for part in parts}) > 1:
        raise InputError("Some of the files have scored pairs and some bare ones. Give files of one kind.")
    examples = [example for part in parts for example in part.examples]
    negatives = {texts: wrong for part in parts for texts, wrong in part.negatives.items()}
    places: list[Place] = []
    rows_read = 0
    for part in parts:
        places += [place._replace(row=rows_read + place.row) for place in part.places]
        rows_read += part.rows_read
    return replace(parts[0], examples=examples, negatives=negatives, places=places, rows_read=rows_read)


def _read_file(
    path: Path, options: ReadOptions, schema: ColumnSchema, known: KnownLabels, keeps_places: bool
) -> Dataset:
    data = open_data_file(path, options, schema, labelled=True)
    if isinstance(data, Table):
        return _read_table(data, options, schema, known, keeps_places)
    if options.format:
        raise InputError(f"Plain text has no labels. Give {path} another --format.")

    # It shows no sign of a format, and may still be one.
    has_tags = label_kind(schema.task) is LabelKind.ENTITIES
    table = open_data_file(path, replace(options, format="conll" if has_tags else "csv"), schema, labelled=True)
    assert not isinstance(table, Prose)
    if has_tags or data.separator or not table.sample or _has_a_label_column(table):
        return _read_table(table, options, schema, known, keeps_places)
    raise InputError(
        f"{path} looks like plain text, with no column of labels. Put a tab between each text and its label, "
        "or pass --format csv if commas separate its columns."
    )


def _has_a_label_column(table: Table) -> bool:
    """Prose has commas too, but they do not split every line alike, with a word or a repeated phrase apart."""
    whole = [cells for cells in table.sample if len(cells) == table.width]
    if table.width < 2 or len(whole) < 0.8 * len(table.sample):
        return False
    for cells in zip(*whole, strict=True):
        longest = 3 if len(set(cells)) <= len(cells) / 2 else 1
        if all(len(cell.split()) <= longest and not cell.endswith(".") for cell in cells):
            return True
    return False


def _read_table(
    table: Table,
    options: ReadOptions,
    schema: ColumnSchema,
    known: KnownLabels,
    keeps_places: bool,
    keeps_types: bool = False,
) -> Dataset:
    skipped: Counter[str] = Counter()
    table = table.with_all_columns()
    rows = list(table.rows(skipped))
    if not rows:
        raise InputError(f"{table.name} has no rows.")
    roles = find_roles(table, rows, options, schema, labelled=True)
    all_rows = rows
    rows = _complete_rows(table, rows, roles, skipped)
    reader = reader_class(roles)(table, roles, rows, schema, options, known)
    examples, negatives, labelled_rows = _read_rows(reader, rows, skipped)

    task = roles.task or ""
    note(f"Reading {table.name} as {roles.describe(table)}: {counted(len(examples), 'row')}, task {task}.")
    note_skipped(skipped)
    for row in rows[-FOOT_ROWS:]:
        if looks_like_totals(row.cells):
            warn(
                f"{table.where(row)} looks like totals, but does not add up, so it is kept. "
                "Remove it if it is no data."
            )
    reader.remarks["rows with an empty text"] += sum(not example.texts[0].strip() for example in examples)
    for remark, count in (+reader.remarks).items():
        warn(f"In {table.name}, {remark}: {count:,}.")
    if not examples:
        raise InputError(f"{table.name} has no row with a label. Check --label-column.")
    check_outcome(reader, rows, examples)
    if options.label_names and not reader.label_names:
        warn(f"{table.name} numbers no classes or tags, so --labels has no effect on it.")

    layout = ColumnSchema(
        task=task,
        sides=None if label_kind(task) is LabelKind.CHOICE else len(examples[0].texts),
        texts=list(map(table.title_of, roles.texts)),
        label=table.title_of(roles.labels[0]) if len(roles.labels) == 1 else None,
        width=None if table.names else table.width,
        first_choice=reader.first_choice,
        label_names=reader.label_names,
    )
    dataset = (Dataset if roles.labels else PairsDataset)(
        table.name, task, examples, layout, reader.scheme, reader.by_character, negatives
    )
    if keeps_types and len(roles.labels) == 1 and not reader.label_names:
        dataset = replace(dataset, label_type=type_of_labels(map(reader.cell, labelled_rows)))
    if not keeps_places:
        return dataset
    index_of = {id(row): index for index, row in enumerate(all_rows)}
    places = [Place(index_of[id(row)], table.where(row)) for row in labelled_rows]
    return replace(dataset, places=places, rows_read=len(all_rows))


def _complete_rows(table: Table, rows: list[Row], roles: Roles, skipped: Counter[str]) -> list[Row]:
    """One object with no key for its label is a mistake. Many are the part of a file that is not labelled yet."""
    lacking = [row for row in rows if row.fields is not None and table.lacks(row, roles.labels)]
    if len(lacking) > max(1, len(rows) // 100):
        skipped[f"{_NO_LABEL} (the first is {table.unit} {lacking[0].number})"] += len(lacking)
        numbers = {row.number for row in lacking}
        rows = [row for row in rows if row.number not in numbers]
    for row in rows:
        table.check(row, roles.texts, roles.labels)
    return rows


def _read_rows(
    reader: Reader, rows: list[Row], skipped: Counter[str]
) -> tuple[list[Example], dict[tuple[str, ...], tuple[str, ...]], list[Row]]:
    """The examples, the negatives of each, and the rows of those that have a label."""
    table, roles = reader.table, reader.roles
    examples = []
    labelled_rows = []
    negatives: dict[tuple[str, ...], list[str]] = {}
    for row in rows:
        try:
            example = reader.read(row)
        except InputError as error:
            if str(error).startswith(table.where(row)):
                raise
            raise InputError(f"{table.where(row)}: {error}") from None
        if example is None:
            skipped[_NO_LABEL] += 1
        elif roles.labels:
            examples.append(example)
            labelled_rows.append(row)
        else:
            # A query may have a list of right answers, each of which makes a pair.
            answers = row.cells[roles.texts[1]]
            cells = [row.cells[column] for column in roles.negatives if column < len(row.cells)]
            wrong = [text for cell in cells for text in listed_texts(cell)]
            for answer in listed_texts(answers) if isinstance(answers, list) else example.texts[1:]:
                examples.append(Example((example.texts[0], answer), None))
                if wrong:
                    negatives.setdefault(examples[-1].texts, []).extend(wrong)
            skipped["rows with no right answer"] += answers == []
    return examples, {texts: tuple(dict.fromkeys(wrong)) for texts, wrong in negatives.items()}, labelled_rows
