"""Reading labelled data from files or memory into a `Dataset`, and showing its examples."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertsmith.data.cells import as_text
from bertsmith.data.examples import READERS, KnownLabels, Reader, listed_texts
from bertsmith.data.files import BeirFolder, data_files, files_or_rows, warn_file_counts
from bertsmith.data.opening import open_data_file, open_files_as_one, regroup_rows, table_in_memory
from bertsmith.data.roles import Roles, find_roles
from bertsmith.data.table import FOOTER_ROWS, Grid, Records, Row, Table, looks_like_totals
from bertsmith.errors import InputError
from bertsmith.files.paths import Stamp
from bertsmith.labels import ColumnSchema, Dataset, Example, PairsDataset, Place
from bertsmith.notes import Counts, Event, counted, note, option, shortened, warn
from bertsmith.options import Paths, ReadOptions, Rows
from bertsmith.task_table import LabelKind, label_kind

_NO_LABEL = Event("no_label", "Skipped {counted} with no label{detail}.")
_NO_POSITIVE = Event("no_positive", "Skipped {counted} with no right answer.")
_EMPTY_TEXT = Event("kept_empty_text", "Found {counted} with an empty text.")
_SHOWN_EXAMPLES = 3

Negatives = dict[tuple[str, ...], tuple[str, ...]]  # by an example's texts


def read_dataset(
    data: Paths | Rows | None,
    rows: Rows | None,
    options: ReadOptions,
    schema: ColumnSchema,
    known: KnownLabels = KnownLabels(),  # noqa: B008 (immutable)
    keeps_places: bool = False,
) -> Dataset:
    """`keeps_places` fills in `Dataset.places`. Pairs with no labels give a `PairsDataset`."""
    if (data is None) == (rows is None):
        raise InputError("Give the data in one way: as files, as a data frame, or as rows=.")
    paths, rows = files_or_rows(data) if rows is None else (None, rows)
    if rows is not None:
        in_memory = regroup_rows(table_in_memory(rows), options, schema, labelled=True)
        return _read_table(in_memory, options, schema, known, keeps_places, keeps_types=True)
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
            parts.append(_read_table(_open_table(path, options, schema), options, schema, known, keeps_places))
        schema = parts[0].layout
    return _concatenate(parts)


def _concatenate(parts: list[Dataset]) -> Dataset:
    if len(set(map(type, parts))) > 1:
        raise InputError("Some of the files have pairs with scores, and some without. Give files of one kind.")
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


def _open_table(path: Path, options: ReadOptions, schema: ColumnSchema) -> Table:
    data = open_data_file(path, options, schema, labelled=True)
    if isinstance(data, Table):
        return data
    if options.format:
        raise InputError(f"Plain text has no labels. Give {path} another {option('format')}.")

    # The file shows no sign of a format, but may still have one.
    has_tags = label_kind(schema.task) is LabelKind.ENTITIES
    table = open_data_file(path, replace(options, format="conll" if has_tags else "csv"), schema, labelled=True)
    assert isinstance(table, Table)
    if has_tags or data.separator or not table.sample or _has_a_label_column(table):
        return table
    raise InputError(
        f"{path} looks like plain text, with no column of labels. Put a tab between each text and its label, "
        f"or pass {option('format', 'csv')} if commas separate its columns."
    )


def _has_a_label_column(table: Table) -> bool:
    """Prose has commas too, but they do not set a word or a repeated phrase apart in every line."""
    whole = [list(map(as_text, cells)) for cells in table.sample if len(cells) == table.width]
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
    counts = Counts()
    table = table.with_all_columns()
    all_rows = list(table.rows(counts))
    if not all_rows:
        raise InputError(f"{table.name} has no rows.")
    roles = find_roles(table, all_rows, options, schema, labelled=True)
    task = roles.task or ""
    rows = _complete_rows(table, all_rows, roles, counts)
    reader = READERS[label_kind(task) if roles.labels else None](table, roles, schema, options, known)
    reader.survey(rows)
    examples, example_rows = _read_rows(reader, rows)
    counts[_NO_LABEL] += len(rows) - len(examples)
    if not roles.labels:
        examples, negatives = _expand_pairs(examples, example_rows, roles, counts)
    counts[_EMPTY_TEXT] += sum(not example.texts[0].strip() for example in examples)

    note(f"Reading {table.name} as {roles.describe(table)}: {counted(len(examples), 'row')}, task {task}.")
    warn_file_counts(table.name, counts + reader.counts)
    _check(reader, rows, examples)
    layout = ColumnSchema(
        task=task,
        sides=None if label_kind(task) is LabelKind.CHOICE else len(examples[0].texts),
        texts=list(map(table.title_of, roles.texts)),
        label=table.title_of(roles.labels[0]) if len(roles.labels) == 1 else None,
        width=None if table.names else table.width,
        first_choice=reader.first_choice,
        label_names=reader.label_names,
    )
    if not roles.labels:
        return PairsDataset(table.name, task, examples, layout, negatives=negatives)
    dataset = Dataset(table.name, task, examples, layout, reader.scheme, reader.by_character)
    if keeps_types and len(roles.labels) == 1 and not reader.label_names:
        dataset = replace(dataset, label_type=_label_type(map(reader.label_cell, example_rows)))
    if keeps_places:
        index_of = {id(row): index for index, row in enumerate(all_rows)}
        places = [Place(index_of[id(row)], table.where(row)) for row in example_rows]
        dataset = replace(dataset, places=places, rows_read=len(all_rows))
    return dataset


def _complete_rows(table: Table, rows: list[Row], roles: Roles, counts: Counts) -> list[Row]:
    """One record with no key for its label is a mistake. Many are the part of a file that is not labelled yet."""
    if isinstance(table, Records):
        unlabelled = [row.number for row in rows if table.missing_key(row, roles.labels) is not None]
        if len(unlabelled) > max(1, len(rows) // 100):
            counts[_NO_LABEL.about(f", first at {table.unit} {unlabelled[0]}")] += len(unlabelled)
            numbers = set(unlabelled)
            rows = [row for row in rows if row.number not in numbers]
    for row in rows:
        table.check(row, roles.texts, roles.labels)
    return rows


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
        answers = row.cells[roles.texts[1]]
        wrong = [text for n in roles.negatives if n < len(row.cells) for text in listed_texts(row.cells[n])]
        for answer in listed_texts(answers) if isinstance(answers, list) else texts[1:]:
            pair = (texts[0], answer)
            pairs.append(Example(pair, None))
            if wrong:
                negatives[pair] = (*negatives.get(pair, ()), *wrong)
        if answers == []:
            counts[_NO_POSITIVE] += 1
    return pairs, {pair: tuple(dict.fromkeys(wrong)) for pair, wrong in negatives.items()}


def _check(reader: Reader, rows: list[Row], examples: list[Example]) -> None:
    """Raises if what was read cannot be what the user meant."""
    table = reader.table
    for row in rows[-FOOTER_ROWS:]:
        if looks_like_totals(row.cells):
            warn(
                f"Kept {table.where(row)}, which looks like totals but does not add up. Remove it if it is no data."
            )
    if not examples:
        raise InputError(f"{table.name} has no row with a label. Check {option('label_column')}.")
    try:
        reader.check(rows, examples)
    except InputError as error:
        raise InputError(f"{table.name}: {error}") from None

    if isinstance(table, Grid) and label_kind(reader.roles.task) is LabelKind.CLASS:
        # Two stray quotes make one field of the rows between them, whose lines then hold labels.
        labels = Counter(map(reader.label_text, rows))
        for row in rows:
            lines = table.rows_inside(row)
            if lines and all(cells[reader.roles.labels[0]].strip() in labels for cells in lines[1:-1] or lines):
                raise InputError(
                    f"{table.where(row)}: a quote opens here and closes {len(lines) - 1:,} lines later, around "
                    'rows of their own. Put each text with a " in quotes, and write the " inside it as "".'
                )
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


def label_names(data: Dataset, example: Example) -> list[str]:
    """An example's classes, or its entity types."""
    match label_kind(data.task):
        case LabelKind.CLASS if example.label is not None:
            return [example.label]
        case LabelKind.LABEL_SET:
            return list(example.label)
        case LabelKind.ENTITIES:
            return [entity.label for entity in example.label.entities]
    return []


def example_as_dict(data: Dataset, example: Example) -> dict[str, Any]:
    """An example as a dry run returns it."""
    kind = label_kind(data.task)
    text, *others = example.texts
    shown: dict[str, Any] = {"text": text}
    if kind is LabelKind.CHOICE:
        shown["choices"] = others
    elif others:
        shown["pair"] = others[0]

    if kind is LabelKind.ENTITIES:
        shown["entities"] = [
            {"text": text[start:end], "label": label, "start": start, "end": end}
            for start, end, label in example.label.entities
        ]
    elif kind is LabelKind.LABEL_SET:
        shown["labels"] = list(example.label)
    elif kind is LabelKind.ANSWERS:
        shown["label"] = example.label[0].text if example.label else None
    elif example.label is not None:
        shown["label"] = example.label
    if isinstance(data, PairsDataset) and data.negatives:
        shown["negatives"] = list(data.negatives.get(example.texts, ()))
    return shown


def format_example(shown: dict[str, Any]) -> str:
    """One line for the result of `example_as_dict`."""
    line = " and ".join(_quoted(shown[key]) for key in ("text", "pair") if key in shown)
    if "entities" in shown:
        entities = [f"{_quoted(entity['text'])} ({entity['label']})" for entity in shown["entities"]]
        return f"{line} has {shortened(', '.join(entities), 300) or 'no entity'}"
    if "labels" in shown:
        return f"{line} -> {shortened(', '.join(shown['labels'])) or 'no label'}"
    if "choices" in shown:
        return f"{line} -> {_quoted(shown['choices'][shown['label']])}"
    if shown.get("negatives"):
        return f"{line}, and not {_quoted(shown['negatives'][0])}"
    if "label" in shown:
        return f"{line} -> {'no answer' if shown['label'] is None else shortened(str(shown['label']))}"
    return line


def _quoted(text: str) -> str:
    return repr(shortened(text, 100))


def show_examples(data: Dataset) -> None:
    """Shows the first few examples that each bring a new label, and else just the first few."""
    chosen: list[int] = []
    seen: set[str] = set()
    for index, example in enumerate(data.examples[:100_000]):
        if not seen.issuperset(names := label_names(data, example)):
            seen.update(names)
            chosen.append(index)
        if len(chosen) == _SHOWN_EXAMPLES:
            break
    chosen += [index for index in range(min(_SHOWN_EXAMPLES, len(data.examples))) if index not in chosen]
    for index in sorted(chosen[:_SHOWN_EXAMPLES]):
        note(f"Example: {format_example(example_as_dict(data, data.examples[index]))}")
