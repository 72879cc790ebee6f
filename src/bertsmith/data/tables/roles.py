"""Which columns of a table hold its texts, and which its labels. Every command finds them here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bertsmith.data.labels.task_finder import task_by_labels, task_by_shape
from bertsmith.data.tables import cells as headers
from bertsmith.data.tables.columns import Column, Columns, listing, running_text
from bertsmith.data.tables.table import Row, Table
from bertsmith.errors import InputError
from bertsmith.labels import ColumnSchema as ColumnSchema
from bertsmith.notes import either, warn
from bertsmith.options import ReadOptions
from bertsmith.task_table import TASKS, LabelKind, gives_embeddings, label_kind

_TEXT_HEADERS: dict[LabelKind | None, Sequence[Sequence[str]]] = {
    LabelKind.ANSWERS: headers.QUESTION_HEADERS,
    LabelKind.CHOICE: headers.PROMPT_HEADERS,
    LabelKind.ENTITIES: [*headers.TEXT_HEADERS, *headers.WORDS_HEADERS],
}
_LABEL_HEADERS: dict[LabelKind | None, Sequence[Sequence[str]]] = {
    LabelKind.ANSWERS: [*headers.ANSWER_HEADERS, *headers.LABEL_HEADERS],
    LabelKind.ENTITIES: [*headers.TAGS_HEADERS, *headers.LABEL_HEADERS],
    LabelKind.CHOICE: [*headers.LABEL_HEADERS, *headers.ANSWER_HEADERS, ("answerkey",)],
    LabelKind.CLASS: [*headers.LABEL_HEADERS, *headers.ANSWER_HEADERS, ("answerkey",)],
}
Found = tuple[Column, ...]


class Roles(NamedTuple):
    task: str | None  # None for texts that are read without labels
    texts: tuple[int, ...]
    labels: tuple[int, ...] = ()  # several if each label has a column of its own
    negatives: tuple[int, ...] = ()
    doubt: str = ""  # another reading that fits too

    def describe(self, table: Table) -> str:
        if table.fields_used is not None:
            return "; ".join(filter(None, [table.kind, table.fields_used]))
        used = self.texts + self.labels + self.negatives
        unused = tuple(index for index in range(table.width) if index not in used) if self.labels else ()
        roles = {
            "text in": self.texts,
            "label in": self.labels,
            "negatives in": self.negatives,
            "not using": unused,
        }
        parts = [table.layout]
        for role, columns in roles.items():
            if columns:
                noun = "columns" if len(columns) > 1 else "column"
                parts.append(f"{role} {noun} {', '.join(map(table.title_of, columns[:30]))}")
        return "; ".join(parts)


def find_roles(
    table: Table, rows: Sequence[Row], options: ReadOptions, schema: ColumnSchema | None, labelled: bool
) -> Roles:
    """What the options say comes first, then the schema, then the headers, and last the cells.

    With no schema, the table is wanted for its texts alone, as by `pretrain` and `embed`.
    """
    columns = Columns(table, rows, strings_only=schema is None)
    texts, label = _given(columns, options) if table.fields_used is None else ((), None)
    if schema is None:
        return _texts_alone(columns, texts)
    known_texts, known_label = _remembered(columns, schema)
    if not texts and label not in known_texts:
        texts = known_texts
    if label is None and known_label not in texts:
        label = known_label
    label = label or _annotated(columns)

    task = schema.task or task_by_shape(columns, label)
    if label is None:
        named = columns.named(_LABEL_HEADERS.get(label_kind(task), headers.LABEL_HEADERS))
        label = next((column for column in named if column not in texts), None)
    negatives: Found = ()
    if label is None and (task is None or gives_embeddings(task)):
        texts, negatives = _triples(columns, texts, task)
    texts = texts or _text_columns(columns, task, schema.sides, label)
    if task is None and len(texts) > 2:
        task = "choice"
    _check_sides(table, task, schema.sides, len(texts))

    labels: Found = ()
    if labelled and not negatives:
        labels = (label,) if label else _label_columns(columns, task, texts)
    if labelled and task is None:
        task = task_by_labels(columns, labels[0], bool(options.label_names)) if labels else "similarity"
    return Roles(task, _indices(texts), _indices(labels), _indices(negatives))


def _indices(columns: Sequence[Column]) -> tuple[int, ...]:
    return tuple(column.index for column in columns)


def _given(columns: Columns, options: ReadOptions) -> tuple[Found, Column | None]:
    names = options.text_columns or (("1", "2") if options.format == "pairs" else ())
    texts = tuple(map(columns.find, names))
    label = None if options.label_header is None else columns.find(options.label_header, "--label-column")
    if label in texts:
        raise InputError("--label-column is one of the --text-column. Give each column one role.")
    return texts, label


def _annotated(columns: Columns) -> Column | None:
    annotated = list(map(columns.find, columns.table.annotated))
    if len(annotated) > 1:
        raise _which_label(columns, annotated)
    return annotated[0] if annotated else None


def _remembered(columns: Columns, schema: ColumnSchema) -> tuple[Found, Column | None]:
    if not schema.width:
        texts = columns.named([list(map(headers.header_key, schema.texts))])
        labels = columns.named([[headers.header_key(schema.label)]]) if schema.label else ()
        return texts, labels[0] if labels else None
    if columns.has_header or len(columns.all) != schema.width:
        return (), None
    texts = tuple(map(columns.find, schema.texts))
    # An id and a text are as wide as a text and a label.
    running = running_text(columns.all)
    if len(running) >= len(texts) and not set(texts) <= set(running):
        return (), None
    return texts, columns.find(schema.label) if schema.label else None


def _texts_alone(columns: Columns, given: Found) -> Roles:
    if len(given) > 2:
        how = either("once for a text, or twice", "one column for a text, or a list of two")
        raise InputError(f"Give --text-column {how} for a pair.")
    if given or len(columns.all) == 1:
        return Roles(None, _indices(given) or (0,))
    pair = columns.named(headers.PAIR_HEADERS)
    named = columns.named(headers.TEXT_HEADERS) or pair
    if pair and named != pair:
        both = " and ".join(column.title for column in pair)
        return Roles(None, _indices(named), doubt=f"For pairs of {both}, as `finetune` reads, pass --text-column.")
    if named:
        return Roles(None, _indices(named))
    found = running_text(columns.all)
    # A title beside an abstract, or a column of occasional remarks, is no pair.
    is_a_pair = len(found) == sum(bool(column.cells) for column in columns.all) == 2
    if len(found) == 1 or (is_a_pair and all(column.filled >= 0.5 for column in found)):
        return Roles(None, _indices(found))
    raise _which_text(columns, found, 1, 2)


def _triples(columns: Columns, texts: Found, task: str | None) -> tuple[Found, Found]:
    """A query and its answer, and the columns of wrong answers. With no such columns, `texts` and none."""
    if len(texts) > 2:
        return (texts[:2], texts[2:]) if task else (texts, ())
    pair = columns.named(headers.PAIR_HEADERS)
    if pair and headers.names_positives(pair[1].key) and texts in ((), pair):
        # Headers that say so much hold even for a few short answers, which look like labels.
        named = tuple(column for column in columns.others(pair) if headers.names_negatives(column.key))
        if named and not any(column.holds_flags or column.holds_scores for column in (pair[1], *named)):
            return pair, named
    found = [column for column in running_text(columns.others([])) if not column.holds_labels]
    negatives = tuple(column for column in found if headers.names_negatives(column.key) and column not in texts)
    rest = tuple(column for column in found if column not in negatives)
    if negatives:
        pair = texts or columns.named(headers.PAIR_HEADERS) or rest
        return (pair, negatives) if len(pair) == 2 else (texts, ())
    in_use = sum(bool(column.cells) for column in columns.all)
    if not columns.has_header and in_use == len(rest) == 3 and texts in ((), rest[:2]):
        warn(
            "The three columns of text are read as a query, its answer and a wrong answer. Else pass --text-column."
        )
        return rest[:2], rest[2:]
    return texts, ()


def _text_columns(columns: Columns, task: str | None, sides: int | None, label: Column | None) -> Found:
    kind = label_kind(task)
    endings = columns.endings if kind is LabelKind.CHOICE else ()
    fewest, most = (1, 1) if endings else _bounds(task, sides)
    choices = _TEXT_HEADERS.get(kind, [*headers.PAIR_HEADERS, *headers.TEXT_HEADERS])
    named = columns.named(names for names in choices if fewest <= len(names) <= most)
    if named and label not in named:
        return named + endings

    free = columns.others([label, *endings])
    if kind is LabelKind.ENTITIES:
        free = _preferring(free, lambda column: not columns.holds_entities(column))
    found = [column for column in running_text(free) if not headers.names_labels(column.key)]
    if kind is not LabelKind.CHOICE or len(found) <= 3:
        found = _preferring(found, lambda column: column.filled >= 0.5)
    if kind is not LabelKind.CHOICE and len(found) > fewest:
        found = _preferring(found, lambda column: not column.holds_labels and not columns.holds_ids(column))
    if len(found) < fewest == len(free):
        found = free
    # Three endings or more, and a column that picks among just that many, can only be a choice.
    if task is None and len(found) > 3 and any(c.picks_among(len(found) - 1) for c in columns.others(found)):
        return tuple(found)
    if not fewest <= len(found) <= most:
        raise _which_text(columns, found, fewest, most)
    if kind is LabelKind.ANSWERS:
        found.sort(key=lambda column: sum(map(len, column.sample)))  # the context is the longer
    return (*found, *endings)


def _label_columns(columns: Columns, task: str | None, texts: Found) -> Found:
    """Bare pairs have none."""
    kind = label_kind(task)
    candidates = [
        column for column in columns.others(texts) if column.cells and not columns.is_named_as_ids(column)
    ]
    flags = [column for column in candidates if columns.has_header and column.holds_flags]
    if kind is LabelKind.LABEL_SET and len(flags) > 1:
        return tuple(flags)
    may_have_none = len(texts) == 2 and (task is None or TASKS[task].label_optional)
    if may_have_none:
        candidates = [c for c in candidates if headers.names_labels(c.key) or not columns.holds_ids(c)]
        candidates = [column for column in candidates if task is None or column.holds_scores]
    if kind is LabelKind.ANSWERS and columns.has_header:
        candidates = []

    # Each in turn narrows the candidates down, unless none has it.
    signs: list[Callable[[Column], bool]] = [
        lambda column: kind is LabelKind.NUMBER and column.holds_scores,
        lambda column: kind is LabelKind.CHOICE and column.picks_among(len(texts) - 1),
        lambda column: kind is LabelKind.ENTITIES and columns.holds_entities(column),
        lambda column: headers.names_labels(column.key),
        lambda column: (kind is LabelKind.NUMBER or not (task or columns.has_header)) and column.holds_fractions,
        lambda column: not columns.holds_ids(column),
        lambda column: len(column.counts) > 1,
        lambda column: column.filled >= 0.5 or (column.filled >= 0.1 and column.holds_labels),
        lambda column: any(map(str.isalnum, "".join(column.sample))),
        lambda column: column.holds_labels or column not in running_text([column, *texts]),
        lambda column: columns.has_header or not column.holds_codes,
    ]
    for sign in signs:
        candidates = _preferring(candidates, sign)
    if len(candidates) > 1:
        raise _which_label(columns, candidates, may_be_flags=len(flags) > 1)
    if not candidates and not may_have_none:
        raise InputError(
            f"{columns.table.name} has no column of {'answers' if kind is LabelKind.ANSWERS else 'labels'}. "
            f"Add one, or name it with --label-column. Its columns are {listing(columns.all)}."
        )
    if candidates and gives_embeddings(task) and columns.has_header and not headers.names_labels(candidates[0].key):
        warn(
            f"Column {candidates[0].title} is read as how similar the two texts are. "
            "If it is not that, delete it, and the rows are read as queries and their answers."
        )
    return tuple(candidates)


def _preferring(columns: list[Column], sign: Callable[[Column], bool]) -> list[Column]:
    if len(columns) < 2:
        return columns
    return list(filter(sign, columns)) or columns


def _bounds(task: str | None, sides: int | None) -> tuple[int, int]:
    """The fewest and the most texts that a row may have."""
    if sides:
        return sides, sides
    return TASKS[task].text_columns if task in TASKS else (1, 2)


def _which_text(columns: Columns, candidates: Sequence[Column], fewest: int, most: int) -> InputError:
    how = {
        (1, 1): either("once", "one column"),
        (1, 2): either("or pass it twice for pairs", "or a list of two for pairs"),
        (2, 2): either("twice", "a list of two"),
    }.get((fewest, most), "for the prompt and for each ending")
    return InputError(
        f"{columns.table.name}: which column holds the text? Pass --text-column, {how}. "
        f"The candidates are {listing(candidates or columns.all)}."
    )


def _which_label(columns: Columns, candidates: Sequence[Column], may_be_flags: bool = False) -> InputError:
    each = ", or --task multilabel if each is a label of its own" if may_be_flags else ""
    return InputError(
        f"{columns.table.name}: which column holds the label? Pass --label-column{each}. "
        f"The candidates are {listing(candidates)}."
    )


def _check_sides(table: Table, task: str | None, sides: int | None, given: int) -> None:
    fewest, most = _bounds(task, sides)
    if not fewest <= given <= most:
        taker = "the model" if sides else f"the task {task}"
        wanted = f"{fewest}" if fewest == most else f"{fewest} to {most}"
        raise InputError(
            f"{table.name}: {taker} takes {wanted} text {'columns' if most > 1 else 'column'}, not {given}. "
            f"Pass --text-column {either('once for each', 'a list of them')}."
        )
