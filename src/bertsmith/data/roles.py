"""Finding which columns of a table hold its texts, and which its labels. Every command does it here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bertsmith.data import headers
from bertsmith.data.columns import Column, Columns, describe_columns, prose_columns
from bertsmith.data.table import Row, Table
from bertsmith.data.task_inference import task_by_columns, task_by_labels
from bertsmith.errors import InputError
from bertsmith.labels import ColumnSchema
from bertsmith.notes import either, option, warn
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
    """The indices of the columns that a command reads."""

    task: str | None  # None for texts that are read without labels
    texts: tuple[int, ...]
    labels: tuple[int, ...] = ()  # several if each label has a column of its own
    negatives: tuple[int, ...] = ()
    unread_pair: tuple[str, ...] = ()  # the titles of a likely pair, if only one text is read

    def describe(self, table: Table) -> str:
        if table.fields_used is not None:
            return "; ".join(filter(None, [table.kind, table.fields_used]))
        used = self.texts + self.labels + self.negatives
        roles = {
            "pairs in" if len(self.texts) == 2 and not self.task else "text in": self.texts,
            "label in": self.labels,
            "negatives in": self.negatives,
            "not using": tuple(index for index in range(table.width) if self.labels and index not in used),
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
    """The options come first, then the schema, then the headers, and last the cells.

    With no schema, only the table's texts are wanted, as by `pretrain` and `embed`.
    """
    columns = Columns(table, rows, strings_only=schema is None)
    texts, label = _from_options(columns, options) if table.fields_used is None else ((), None)
    if schema is None:
        return _texts_alone(columns, texts)
    known_texts, known_label = _from_schema(columns, schema)
    if not texts and label not in known_texts:
        texts = known_texts
    if label is None and known_label not in texts:
        label = known_label
    if label is None and table.annotated:
        label = _only_label(columns, list(map(columns.find, table.annotated)))

    task = schema.task or task_by_columns(columns, label)
    if label is None:
        named = columns.named(_LABEL_HEADERS.get(label_kind(task), headers.LABEL_HEADERS))
        label = next((column for column in named if column not in texts), None)
    negatives: Found = ()
    if label is None and (task is None or gives_embeddings(task)):
        texts, negatives = _triplets(columns, texts, task)
    texts = texts or _text_columns(columns, task, schema.sides, label)
    if task is None and len(texts) > 2:
        task = "choice"
    _check_text_count(table, task, schema.sides, len(texts))

    labels: Found = ()
    if labelled and not negatives:
        labels = (label,) if label else _label_columns(columns, task, texts)
    if labelled and task is None:
        task = task_by_labels(columns, labels[0], bool(options.label_names)) if labels else "similarity"
    return Roles(task, _indices(texts), _indices(labels), _indices(negatives))


def _indices(columns: Sequence[Column]) -> tuple[int, ...]:
    return tuple(column.index for column in columns)


def _from_options(columns: Columns, options: ReadOptions) -> tuple[Found, Column | None]:
    names = options.text_columns or (("1", "2") if options.format == "pairs" else ())
    texts = tuple(map(columns.find, names))
    label = None if options.label_header is None else columns.find(options.label_header, "label_column")
    if label in texts:
        raise InputError(
            f"{option('label_column')} is one of the {option('text_column')}. Give each column one role."
        )
    return texts, label


def _from_schema(columns: Columns, schema: ColumnSchema) -> tuple[Found, Column | None]:
    if not schema.width:
        texts = columns.named([list(map(headers.header_key, schema.texts))])
        labels = columns.named([[headers.header_key(schema.label)]]) if schema.label else ()
        return texts, labels[0] if labels else None
    if columns.has_header or len(columns.all) != schema.width:
        return (), None
    texts = tuple(map(columns.find, schema.texts))
    # An id and a text are as wide as a text and a label.
    prose = prose_columns(columns.all)
    if len(prose) >= len(texts) and not set(texts) <= set(prose):
        return (), None
    return texts, columns.find(schema.label) if schema.label else None


def _texts_alone(columns: Columns, given: Found) -> Roles:
    if len(given) > 2:
        how = either("once for a text, or twice", "one column for a text, or a list of two")
        raise InputError(f"Give {option('text_column')} {how} for a pair.")
    if given or len(columns.all) == 1:
        return Roles(None, _indices(given) or (0,))
    pair = columns.named(headers.PAIR_HEADERS)
    if named := columns.named(headers.TEXT_HEADERS) or pair:
        return Roles(None, _indices(named), unread_pair=tuple(column.title for column in pair if named != pair))
    found = prose_columns(columns.all)
    # A title beside an abstract, or a column of occasional comments, is not a pair.
    is_pair = len(found) == sum(bool(column.cells) for column in columns.all) == 2
    if len(found) == 1 or (is_pair and all(column.filled >= 0.5 for column in found)):
        return Roles(None, _indices(found))
    raise _which_text(columns, found, 1, 2)


def _triplets(columns: Columns, texts: Found, task: str | None) -> tuple[Found, Found]:
    """The query and positive columns, and the negative ones. With no negatives, `texts` is returned as it is."""
    if len(texts) > 2:
        return (texts[:2], texts[2:]) if task else (texts, ())
    pair = columns.named(headers.PAIR_HEADERS)
    if pair and pair[1].key in headers.POSITIVE_HEADERS and texts in ((), pair):
        # Such headers hold even for a few short answers, which look like labels.
        named = tuple(column for column in columns.others(pair) if headers.NEGATIVE_HEADER.fullmatch(column.key))
        if named and not any(column.holds_booleans or column.holds_scores for column in (pair[1], *named)):
            return pair, named
    found = [column for column in prose_columns(columns.others([])) if not column.holds_labels]
    negatives = tuple(c for c in found if headers.NEGATIVE_HEADER.fullmatch(c.key) and c not in texts)
    rest = tuple(column for column in found if column not in negatives)
    if negatives:
        pair = texts or pair or rest
        return (pair, negatives) if len(pair) == 2 else (texts, ())
    in_use = sum(bool(column.cells) for column in columns.all)
    if not columns.has_header and in_use == len(rest) == 3 and texts in ((), rest[:2]):
        warn(
            f"Reading the three texts as a query, a positive and a negative. If not, pass {option('text_column')}."
        )
        return rest[:2], rest[2:]
    return texts, ()


def _text_columns(columns: Columns, task: str | None, count: int | None, label: Column | None) -> Found:
    kind = label_kind(task)
    choices = columns.choices if kind is LabelKind.CHOICE else ()
    fewest, most = (1, 1) if choices else _text_count_range(task, count)
    name_sets = _TEXT_HEADERS.get(kind, [*headers.PAIR_HEADERS, *headers.TEXT_HEADERS])
    named = columns.named(names for names in name_sets if fewest <= len(names) <= most)
    if named and label not in named:
        return named + choices

    free = columns.others([label, *choices])
    if kind is LabelKind.ENTITIES:
        free = _prefer(free, lambda column: not columns.holds_entities(column))
    found = [column for column in prose_columns(free) if not headers.is_label_header(column.key)]
    if kind is not LabelKind.CHOICE or len(found) <= 3:
        found = _prefer(found, lambda column: column.filled >= 0.5)
    if kind is not LabelKind.CHOICE and len(found) > fewest:
        found = _prefer(found, lambda column: not column.holds_labels and not columns.holds_ids(column))
    if len(found) < fewest == len(free):
        found = free
    # Three choices or more, and a column that picks among just that many, can only be multiple choice.
    if task is None and len(found) > 3 and any(c.picks_among(len(found) - 1) for c in columns.others(found)):
        return tuple(found)
    if not fewest <= len(found) <= most:
        raise _which_text(columns, found, fewest, most)
    if kind is LabelKind.ANSWERS:
        found.sort(key=lambda column: sum(map(len, column.sample)))  # the context is the longer
    return (*found, *choices)


def _label_columns(columns: Columns, task: str | None, texts: Found) -> Found:
    """Empty for pairs with no labels."""
    kind = label_kind(task)
    candidates = [column for column in columns.others(texts) if column.cells and not columns.has_id_header(column)]
    booleans = [column for column in candidates if columns.has_header and column.holds_booleans]
    if kind is LabelKind.LABEL_SET and len(booleans) > 1:
        return tuple(booleans)
    is_optional = len(texts) == 2 and (task is None or TASKS[task].label_optional)
    if is_optional:
        candidates = [c for c in candidates if headers.is_label_header(c.key) or not columns.holds_ids(c)]
        candidates = [column for column in candidates if task is None or column.holds_scores]
    if kind is LabelKind.ANSWERS and columns.has_header:
        candidates = []
    if not candidates and is_optional:
        return ()
    if not candidates:
        raise InputError(
            f"{columns.table.name} has no column of {'answers' if kind is LabelKind.ANSWERS else 'labels'}. "
            f"Add one, or name it with {option('label_column')}. Its columns are {describe_columns(columns.all)}."
        )

    preferences: list[Callable[[Column], bool]] = [
        lambda column: kind is LabelKind.NUMBER and column.holds_scores,
        lambda column: kind is LabelKind.CHOICE and column.picks_among(len(texts) - 1),
        lambda column: kind is LabelKind.ENTITIES and columns.holds_entities(column),
        lambda column: headers.is_label_header(column.key),
        lambda column: (kind is LabelKind.NUMBER or not (task or columns.has_header)) and column.holds_fractions,
        lambda column: not columns.holds_ids(column),
        lambda column: len(column.counts) > 1,
        lambda column: column.filled >= 0.5 or (column.filled >= 0.1 and column.holds_labels),
        lambda column: any(map(str.isalnum, "".join(column.sample))),
        lambda column: column.holds_labels or column not in prose_columns([column, *texts]),
        lambda column: columns.has_header or not column.holds_codes,
    ]
    for preference in preferences:
        candidates = _prefer(candidates, preference)
    label = _only_label(columns, candidates, may_be_multilabel=len(booleans) > 1)
    if gives_embeddings(task) and columns.has_header and not headers.is_label_header(label.key):
        warn(
            f"Column {label.title} is read as how similar the two texts are. "
            "If it is not that, delete it, and the rows are read as queries and their answers."
        )
    return (label,)


def _prefer(columns: list[Column], test: Callable[[Column], bool]) -> list[Column]:
    """The columns that pass the test, or all of them if none does."""
    return columns if len(columns) < 2 else list(filter(test, columns)) or columns


def _only_label(columns: Columns, candidates: Sequence[Column], may_be_multilabel: bool = False) -> Column:
    if len(candidates) == 1:
        return candidates[0]
    or_each = f", or {option('task', 'multilabel')} if each is a label of its own" if may_be_multilabel else ""
    raise InputError(
        f"{columns.table.name}: which column holds the label? Pass {option('label_column')}{or_each}. "
        f"The candidates are {describe_columns(candidates)}."
    )


def _which_text(columns: Columns, candidates: Sequence[Column], fewest: int, most: int) -> InputError:
    how = {
        (1, 1): either("once", "one column"),
        (1, 2): either("or pass it twice for pairs", "or a list of two for pairs"),
        (2, 2): either("twice", "a list of two"),
    }.get((fewest, most), "for the prompt and for each choice")
    return InputError(
        f"{columns.table.name}: which column holds the text? Pass {option('text_column')}, {how}. "
        f"The candidates are {describe_columns(candidates or columns.all)}."
    )


def _text_count_range(task: str | None, model_count: int | None) -> tuple[int, int]:
    """The fewest and the most texts that a row may have."""
    if model_count:
        return model_count, model_count
    return TASKS[task].text_columns if task in TASKS else (1, 2)


def _check_text_count(table: Table, task: str | None, model_count: int | None, given: int) -> None:
    fewest, most = _text_count_range(task, model_count)
    if not fewest <= given <= most:
        taker = "the model" if model_count else f"the task {task}"
        wanted = f"{fewest}" if fewest == most else f"{fewest} to {most}"
        raise InputError(
            f"{table.name}: {taker} takes {wanted} text {'columns' if most > 1 else 'column'}, not {given}. "
            f"Pass {option('text_column')} {either('once for each', 'a list of them')}."
        )
