"""Reading labelled data from files or memory into a `Dataset`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from bertsmith.data.cells import as_text, parse_nested, texts_in
from bertsmith.data.examples import READERS, KnownLabels, Reader
from bertsmith.data.files import BeirFolder, data_files, files_or_rows, warn_file_counts
from bertsmith.data.formats import doccano
from bertsmith.data.label_cells import LabelCells
from bertsmith.data.opening import open_files_as_one, open_table, read_export, table_in_memory
from bertsmith.data.questions import Question
from bertsmith.data.roles import Roles, find_roles
from bertsmith.data.table import Records, Row, Table, is_empty
from bertsmith.errors import InputError
from bertsmith.files.paths import Stamp
from bertsmith.labels import ColumnSchema, Dataset, Example, PairsDataset, Place, label_key
from bertsmith.notes import Counts, Event, counted, note, option, warn
from bertsmith.options import Paths, ReadOptions, Rows
from bertsmith.task_table import LabelKind, gives_embeddings, label_kind

_NO_LABEL = Event("no_label", "Skipped {counted} with no label{detail}.")
_NO_POSITIVE = Event("no_positive", "Skipped {counted} with no right answer.")
_EMPTY_TEXT = Event("kept_empty_text", "Found {counted} with an empty text.")

Negatives = dict[tuple[str, ...], tuple[str, ...]]  # by an example's texts


def read_dataset(
    data: Paths | Rows | None,
    rows: Rows | None,
    options: ReadOptions,
    schema: ColumnSchema,
    known: KnownLabels = KnownLabels(),  # noqa: B008 (immutable)
    keeps_places: bool = False,
    takes_pairs: bool = False,
) -> Dataset:
    """`keeps_places` fills in `Dataset.places`.

    Pairs with no labels give a `PairsDataset`, for a task that needs labels only if the caller `takes_pairs`.
    """
    if (data is None) == (rows is None):
        raise InputError("Give the data in one way: as files, as a data frame, or as rows=.")
    paths, rows = files_or_rows(data) if rows is None else (None, rows)
    if rows is not None:
        tables = [read_export(table_in_memory(rows), options, schema, labelled=True)]
    else:
        tables = _open_tables(paths or [], options, schema)

    parts: list[Dataset] = []
    for table in tables:
        expected = parts[0].layout if parts else schema
        parts.append(_read_table(table.loaded(), options, expected, known, keeps_places, rows is not None))
    if isinstance(parts[0], PairsDataset) and schema.task and not (takes_pairs or gives_embeddings(schema.task)):
        raise InputError(f"{parts[0].name} has no column of labels. Name it with {option('label_column')}.")
    return _concatenate(parts)


def _open_tables(paths: Paths, options: ReadOptions, schema: ColumnSchema) -> list[Table]:
    if beir := BeirFolder.find(paths):
        raise InputError(
            f"{beir.folder} is a BEIR folder, which has queries and documents and no labels. "
            "It is for `bertsmith search` and `evaluate`, and for `finetune` with the task similarity or classify."
        )
    files = data_files(paths)
    if table := open_files_as_one(files, options, labelled=True):
        return [table]
    tables = []
    for path in [path for path in files if path.stat().st_size] or files:
        with Stamp.of(path).unchanged():
            tables.append(open_table(path, options, schema, labelled=True))
    merged = doccano.merge(tables) if len(tables) > 1 else None
    return [merged] if merged else tables


def _concatenate(parts: list[Dataset]) -> Dataset:
    if len(set(map(type, parts))) > 1:
        raise InputError("Some of the files have pairs with scores, and some without. Give files of one kind.")
    classes = [
        {label_key(label) for _, label in part.examples}
        for part in parts
        if len(parts) > 1 and part.task == "classify"
    ]
    for part, own in zip(parts, classes, strict=False):
        if len(own) > 1 and len(classes[0]) > 1 and own.isdisjoint(classes[0]):
            raise InputError(
                f"{part.name} has none of the labels of {parts[0].name}. Name them alike, or join the files."
            )
    examples: list[Example] = []
    places: list[Place] = []
    rows_read = 0
    for part in parts:
        examples += part.examples
        places += [place._replace(row=rows_read + place.row) for place in part.places]
        rows_read += part.rows_read
    whole = replace(parts[0], examples=examples, places=places, rows_read=rows_read)
    if isinstance(whole, PairsDataset):
        pairs = (part for part in parts if isinstance(part, PairsDataset))
        return replace(whole, negatives={texts: wrong for part in pairs for texts, wrong in part.negatives.items()})
    return whole


def _read_table(
    table: Table, options: ReadOptions, schema: ColumnSchema, known: KnownLabels, keeps_places: bool, is_typed: bool
) -> Dataset:
    """`is_typed` is for rows in memory, whose labels are given back in their Python type."""
    counts = Counts()
    all_rows = list(table.rows(counts))
    table = replace(
        table, sample=[row for row in all_rows if row.is_data and (row.cells[0] or not is_empty(row.cells))]
    )
    if not table.sample:
        raise InputError(f"{table.name} has no rows.")
    if options.missing is None:
        options = replace(options, missing=schema.missing)

    roles = find_roles(table, options, schema, labelled=True)
    lacking = _check_rows(table, roles)
    labels = LabelCells(table, roles, options, known.names)
    task = (roles.task or labels.task()) if roles.labels else "similarity"
    roles = roles._replace(task=task)
    rows = table.sample
    if lacking and label_kind(task) not in (LabelKind.LABEL_SET, LabelKind.ENTITIES):  # where that may mean "none"
        counts[_NO_LABEL.about(f", first at {table.unit} {min(lacking)}")] += len(lacking)
        rows = [row for row in rows if row.number not in lacking]
    reader = READERS[label_kind(task) if roles.labels else None](labels, roles, schema, options, known)
    reader.survey(rows)
    examples, example_rows = _read_rows(reader, rows)
    counts[_NO_LABEL] += len(rows) - len(examples)
    if not roles.labels:
        examples, negatives = _expand_pairs(examples, example_rows, roles, counts)
    counts[_EMPTY_TEXT] += sum(not example.texts[0].strip() for example in examples)
    _check(reader, examples)

    note(f"Reading {table.name} as {roles.describe(table)}: {counted(len(examples), 'row')}, task {task}.")
    warn_file_counts(table.name, counts + reader.counts)
    layout = ColumnSchema(
        task=task,
        sides=None if label_kind(task) is LabelKind.CHOICE else len(examples[0].texts),
        texts=list(map(table.title_of, roles.texts)),
        label=table.title_of(roles.labels[0]) if len(roles.labels) == 1 else None,
        width=None if table.names else table.width,
        first_choice=reader.first_choice,
        label_names=reader.label_names,
        missing=options.missing_cells,
        decimal=reader.decimal,
    )
    if not roles.labels:
        return PairsDataset(table.name, task, examples, layout, negatives=negatives)
    dataset = Dataset(table.name, task, examples, layout, reader.scheme, reader.by_character)
    if is_typed and len(roles.labels) == 1 and not reader.label_names:
        dataset = replace(dataset, label_type=_label_type(map(reader.label_cell, example_rows)))
    if keeps_places:
        index_of = {id(row): index for index, row in enumerate(all_rows)}
        places = [Place(index_of[id(row)], table.where(row)) for row in example_rows]
        dataset = replace(dataset, places=places, rows_read=len(all_rows))
    return dataset


def _check_rows(table: Table, roles: Roles) -> set[int]:
    """Returns the records that have no key for their label. Just one is a mistake, and several are unlabelled."""
    rows, texts = table.sample, roles.texts
    lacking = {row.number for row in rows if isinstance(table, Records) and table.missing_key(row, roles.labels)}
    for row in rows:
        table.check(row, texts, () if len(lacking) > 1 else roles.labels)
    return lacking


def _read_rows(reader: Reader, rows: list[Row]) -> tuple[list[Example], list[Row]]:
    """The examples, and the row that each came from."""
    examples, example_rows = [], []
    for row in rows:
        try:
            example = reader.read(row)
        except InputError as error:
            where = reader.table.where(row)
            raise InputError(f"{where}: {str(error).removeprefix(f'{where}: ')}") from None
        if example is not None:
            examples.append(example)
            example_rows.append(row)
    return examples, example_rows


def _expand_pairs(
    examples: list[Example], rows: list[Row], roles: Roles, counts: Counts
) -> tuple[list[Example], Negatives]:
    """A query may have a list of right answers, each of which makes a pair. Also returns each pair's negatives."""
    pairs = []
    negatives: Negatives = {}
    for (texts, _), row in zip(examples, rows, strict=True):
        answers = parse_nested(row.cells[roles.segments[1][0]])
        wrong = [text for n in roles.negatives if n < len(row.cells) for text in texts_in(row.cells[n])]
        for answer in texts_in(answers) if isinstance(answers, list) else texts[1:]:
            pair = (texts[0], answer)
            pairs.append(Example(pair, None))
            if wrong:
                negatives[pair] = (*negatives.get(pair, ()), *wrong)
        if answers == []:
            counts[_NO_POSITIVE] += 1
    return pairs, {pair: tuple(dict.fromkeys(wrong)) for pair, wrong in negatives.items()}


def _check(reader: Reader, examples: list[Example]) -> None:
    """Raises if what was read cannot be what the user meant."""
    table = reader.table
    if not examples:
        raise InputError(f"{table.name} has no row with a label. Check {option('label_column')}.")
    try:
        reader.check(examples)
    except Question:
        raise
    except InputError as error:
        raise InputError(f"{table.name}: {error}") from None
    if reader.options.label_names and not reader.label_names:
        warn(f"{table.name} numbers no classes or tags, so {option('labels')} has no effect on it.")


def _label_type(cells: Iterable[Any]) -> str:
    """Each cell is a label or a list of them. pandas makes floats of an integer column that has a gap."""
    labels = [label for cell in cells for label in (cell if isinstance(cell, list) else [cell]) if as_text(label)]
    types = set(map(type, labels))
    if types == {bool}:
        return "bool"
    if not types or not types <= {int, float}:
        return "str"
    return "int" if all(label % 1 == 0 for label in labels) else "float"
