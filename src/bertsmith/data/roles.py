"""Which columns of a table hold its texts, and which its labels. Every command finds them here.

The user's options decide, then the columns that the model remembers, then the format, then known headers, and last
the cells. Where several columns fit, the answer is a `Question`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from bertsmith.data import headers
from bertsmith.data.columns import TEXT_KINDS, Column, Columns, Kind, are_corrections, example, explain_conflicts
from bertsmith.data.questions import Question, Reading, ask, quoted
from bertsmith.data.table import Table
from bertsmith.errors import InputError
from bertsmith.labels import ColumnSchema
from bertsmith.notes import either, option
from bertsmith.options import ReadOptions
from bertsmith.task_table import TASKS, LabelKind, gives_embeddings, label_kind

_LABEL_NAMES: dict[LabelKind | None, Sequence[str]] = {
    LabelKind.ANSWERS: (*headers.ANSWERS, *headers.LABELS),
    LabelKind.ENTITIES: headers.TAGS,
    LabelKind.CHOICE: headers.PICKS,
}
_MAX_OFFERED = 12  # columns in one question

Segments = list[list[int]]  # for each text of an example, the columns that are joined into it


class Roles(NamedTuple):
    """The indices of the columns that a command reads."""

    task: str | None  # None if only the labels can tell, or if there are none
    segments: Segments
    labels: Sequence[int] = ()  # several if each label has a column of its own
    negatives: Sequence[int] = ()

    @property
    def texts(self) -> list[int]:
        return [column for segment in self.segments for column in segment]

    def describe(self, table: Table) -> str:
        if table.fields_used is not None:
            return "; ".join(filter(None, [table.kind, table.fields_used]))
        used = {*self.texts, *self.labels, *self.negatives}
        roles = {
            "text in": [" + ".join(map(table.title_of, segment)) for segment in self.segments],
            "label in": list(map(table.title_of, self.labels)),
            "negatives in": list(map(table.title_of, self.negatives)),
            "not using": [table.title_of(n) for n in range(table.width) if n not in used],
        }
        parts = [f"{role} column{'s' * (len(own) > 1)} {', '.join(own[:30])}" for role, own in roles.items() if own]
        return "; ".join([table.layout, *parts])


def find_roles(table: Table, options: ReadOptions, schema: ColumnSchema, labelled: bool) -> Roles:
    """A pair of texts may come with no labels, even if `labelled`."""
    finder = _Finder(table, schema, labelled)
    finder.take_given(options)
    has_given_texts, has_given_label = bool(finder.texts), bool(finder.label)
    wants_label = labelled and options.label_header != ""
    if labelled and not finder.task:
        finder.task = finder.task_by_columns()
    if wants_label and not finder.label and not table.annotated:
        named = finder.columns.first_named(_LABEL_NAMES.get(finder.kind, headers.LABELS))
        finder.label = None if named in finder.texts else named
    if labelled and not finder.task and not finder.label:
        finder.refuse_unlike_pairs()

    negatives = finder.negatives()
    finder.texts = [column for column in finder.texts if column not in negatives]
    segments = finder.arrange() if has_given_texts else finder.find_texts(negatives)
    finder.texts = [column for segment in segments for column in segment]
    labels = finder.find_labels(len(segments)) if wants_label and not negatives else []
    if labelled and not labels and (len(segments) != 2 or finder.kind is LabelKind.ANSWERS):
        raise finder.no_labels()
    if labels and not has_given_texts and table.fields_used is None:
        finder.ask_about_other_texts(labels, len(segments))
    if len(labels) == 1 and not has_given_label and table.fields_used is None:
        finder.ask_about_verdicts(labels[0])
    return Roles(finder.task, list(map(_indices, segments)), _indices(labels), _indices(negatives))


def _indices(columns: list[Column]) -> list[int]:
    return [column.index for column in columns]


class _Finder:
    def __init__(self, table: Table, schema: ColumnSchema, labelled: bool) -> None:
        self.table = table
        self.columns = Columns(table)
        self.schema = schema
        self.labelled = labelled
        self.task = schema.task or table.task
        self.texts: list[Column] = []
        self.label: Column | None = None

    @property
    def kind(self) -> LabelKind | None:
        return label_kind(self.task)

    @property
    def text_range(self) -> tuple[int, int]:
        """The fewest and the most texts that an example may have."""
        if self.schema.sides:
            return self.schema.sides, self.schema.sides
        return TASKS[self.task].text_columns if self.task in TASKS else (1, 2)

    def take_given(self, options: ReadOptions) -> None:
        """Takes the columns that the options name, or else those of the model's training file."""
        columns, schema = self.columns, self.schema
        if self.table.fields_used is None:
            self.texts = list(map(columns.find, options.text_columns or ("1", "2") * (options.format == "pairs")))
            self.label = columns.find(options.label_header) if options.label_header else None
        if self.label in self.texts:
            raise InputError(f"{option('label_column')} is one of the {option('text_column')}. Give it one role.")

        if schema.width != (None if self.table.names else self.table.width):
            return
        by_title = {headers.header_key(column.title): column for column in reversed(columns.all)}
        *texts, label = (by_title.get(headers.header_key(title or "")) for title in (*schema.texts, schema.label))
        # A column may have lost its texts, and an id and a text are as wide as a text and a label.
        if any(column.kind in (Kind.EMPTY, Kind.IDS, Kind.NUMBERS) for column in texts[:1] if column):
            return
        self._refuse_a_part_of(texts)
        if not self.texts and None not in texts and self.label not in texts:
            self.texts = list(filter(None, texts))
        if not self.label and label not in self.texts and options.label_header != "":
            self.label = label

    def _refuse_a_part_of(self, remembered: list[Column | None]) -> None:
        """Of the columns that a model joins, a file may lack a title, or some choices."""
        titles = self.schema.texts
        absent = [title for title, column in zip(titles, remembered, strict=True) if not column]
        absent = [
            own
            for own in absent
            if not (headers.names_title_of(own, titles[-1]) or headers.CHOICE.fullmatch(own.lower()))
        ]
        if (
            absent
            and any(remembered)
            and len(titles) > (self.schema.sides or 2)
            and self.schema.task
            and not self.texts
        ):
            problem = f"the model reads the columns {', '.join(titles)}, and there is no {absent[0]!r}."
            raise InputError(f"{self.table.name}: {problem} Add it, or name each with {option('text_column')}.")

    def task_by_columns(self) -> str | None:
        columns = self.columns
        named = self.label or (None if self.table.annotated else columns.first_named(headers.TAGS))
        if columns.choices(self.texts) and not (named and columns.holds_entities(named)):
            return "choice"
        answers = columns.first_named(headers.ANSWERS)
        if (
            columns.named(headers.QUESTIONS)
            and answers
            and answers not in self.texts
            and self.label in (None, answers)
        ):
            if not self.label and (other := columns.first_named(headers.LABELS)) and other.can_be_label:
                raise self._which_label([answers, other])
            self.label = answers
            return "classify" if answers.holds_booleans else "qa"
        if spans := next(filter(columns.holds_entities, [named] if named else columns.all[:200]), None):
            free = [] if self.label else [own for own in columns.others([spans]) if own.can_be_label]
            rivals = [own for own in free if headers.names_label(own.name) or own.title in self.table.annotated]
            if rivals := [own for own in rivals if not columns.holds_entities(own)]:
                raise self._which_label([spans, *rivals])
            return "tag"
        # Three choices or more, and a column that picks among just that many, can only be multiple choice.
        texts = self.texts or columns.prose([self.label])
        pickers = [self.label] if self.label else columns.others(texts)
        picker = next((column for column in pickers if len(texts) > 2 and column.picks_among(len(texts) - 1)), None)
        if picker and len(self.texts) == 3:
            readings = [(f"one of {example(texts[1:])}", {"task": "choice"}), ("a class", {"task": "classify"})]
            raise ask(self.table.name, f"what does column {picker.title} give?", readings)
        return "choice" if picker and len(texts) > 3 else None

    def refuse_unlike_pairs(self) -> None:
        """Corrections, or a column for each class, would train as texts that mean the same."""
        pair = self.texts or self.columns.prose([])
        has_label = any(own.can_be_label and not own.sample[0].startswith("[") for own in self.columns.others(pair))
        if len(pair) != 2 or has_label:
            return
        if {column.key for column in pair} in headers.OPPOSITES:
            problem = "each class has a column. Put the texts in one column, and their classes in another."
        elif are_corrections(*pair):
            problem = "these are pairs of a wrong and a corrected text, and no task corrects text."
        else:
            return
        shown, options = self.columns.reading(pair)
        raise ask(self.table.name, problem, [(f"{shown} as similar texts", options | {"task": "similarity"})])

    def negatives(self) -> list[Column]:
        is_encoder = gives_embeddings(self.task)
        if self.label or not (is_encoder or self.task in (None, "classify")):
            return []
        if len(self.texts) > 2:
            return self.texts[2:] if is_encoder else []
        free = [own for own in self.columns.others(self.texts) if own.kind not in (Kind.NUMBERS, Kind.EMPTY)]
        if is_encoder and not self.table.names and len(self.columns.prose([])) == self.table.width == 3:
            return free[-1:]
        named = [column for column in free if headers.NEGATIVE.fullmatch(column.key)]
        return named if len(free) + len(self.texts) >= len(named) + 2 else []

    def arrange(self) -> list[list[Column]]:
        """Columns beyond those that the task takes are joined into its last text, or into a choice's prompt."""
        given, (fewest, most) = self.texts, self.text_range
        if len(given) < fewest or (len(given) > most and self.kind in (LabelKind.ENTITIES, LabelKind.ANSWERS)):
            taker = "the model" if self.schema.sides else f"the task {self.task}"
            raise InputError(
                f"{self.table.name}: {taker} takes {fewest} text column{'s' * (fewest > 1)}, not {len(given)}. "
                f"Pass {option('text_column')} {either('once for each', 'a list of them')}."
            )
        if self.kind is LabelKind.CHOICE:
            choices = self.columns.choices(given[1:]) or given[1:]
            return [[column for column in given if column not in choices], *([choice] for choice in choices)]
        return list(filter(None, [*([column] for column in given[: most - 1]), given[most - 1 :]]))

    def find_texts(self, negatives: list[Column]) -> list[list[Column]]:
        columns = self.columns
        choices = columns.choices([]) if self.kind is LabelKind.CHOICE else []
        free = columns.others([self.label, *negatives, *choices])
        if self.kind is LabelKind.ENTITIES:
            free = [
                column for column in free if column.key in headers.TEXTS or not columns.holds_entities(column)
            ] or free
        fewest, most = (1, 1) if choices else self.text_range
        if choices and (prompt := columns.named(headers.PROMPTS)):
            return [prompt, *([choice] for choice in choices)]

        found = self._named_pair(free, fewest) if most == 2 else []
        if not found and fewest == 1 and (body := self._named_text(free, most)):
            titles = [column for column in free if column.is_title_of(body) and self.kind is not LabelKind.ENTITIES]
            return [[*titles[:1], body], *([choice] for choice in choices)]
        return [[column] for column in (found or self._texts_by_cells(free, fewest, most)) + choices]

    def _named_pair(self, free: list[Column], fewest: int) -> list[Column]:
        if self.kind is LabelKind.ANSWERS:
            return self.columns.named(headers.QUESTIONS)
        keys = {column.key for column in free}
        pair = self.columns.named(names for names in headers.PAIRS if set(names) <= keys)
        pair = pair or self.columns.twins(free)
        if not pair or fewest == 2 or self.label or pair[1].key in headers.POSITIVES:
            return pair
        if not self.labelled and pair[1].key in headers.TEXTS:
            raise self._which_text(pair, 1, 2)
        # A question beside a few short answers is to be classified.
        are_classes = pair[1].kind in (Kind.CLASSES, Kind.NUMBERS) or (self.task and pair[1].repeats)
        return [] if are_classes and pair[1].key in headers.REPLIES else pair

    def _named_text(self, free: list[Column], most: int) -> Column | None:
        """The one column that is named as a text. A plain `text` goes before a name such as `clean_text`."""
        prose = [column for column in free if column.is_running_text]
        named = [column for column in free if column.key in headers.TEXTS]
        if self.kind is LabelKind.ENTITIES:
            named = named or [column for column in free if column.key in headers.WORDS]
        if len(named) != 1:
            named = [own for own in prose or free if headers.names_text(own.name) and own.kind in TEXT_KINDS]
        if len(named) != 1:
            return None
        is_unlike_text = named[0].kind not in (*TEXT_KINDS, Kind.NESTED) or named[0].repeats
        rivals = [own for own in prose if not own.repeats and own not in named and not own.is_title_of(named[0])]
        if is_unlike_text and rivals:
            raise self._which_text([*named, *rivals], 1, most)
        return named[0]

    def _texts_by_cells(self, free: list[Column], fewest: int, most: int) -> list[Column]:
        if self.table.width == len(free) == fewest:
            return free
        in_use = [column for column in self.columns.all if not column.is_constant or column.kind is Kind.PROSE]
        found = self._with_short_texts(free, in_use, fewest, most)
        others = [column for column in {*free} & {*in_use} - {*found} if column.kind is not Kind.IDS]
        # Under a header, the second of two texts may give the label away. Beside other columns, it may be a remark.
        is_pair = not (self.table.names and (self.label or others)) if self.labelled else len(in_use) == 2
        if len(found) != fewest and not (fewest < len(found) <= most and (is_pair or most > 2)):
            raise self._which_text(found if len(found) >= fewest else in_use, fewest, most)
        if self.kind is LabelKind.ANSWERS:
            found.sort(key=lambda column: sum(map(len, column.sample)))  # the context is the longer
        return found

    def _with_short_texts(self, free: list[Column], in_use: list[Column], fewest: int, most: int) -> list[Column]:
        """The columns of running text, and those of a word or two that must be texts too."""
        prose = [column for column in free if column.is_running_text]
        short = [column for column in free if column.kind is Kind.NAMES and column.is_filled]
        short = [column for column in short if fewest > 1 or not column.can_be_label]
        if len(prose) < fewest and (self.labelled or not self.table.names or fewest > 1):
            repeated = [column for column in free if column.kind is Kind.CLASSES and column.words > 1]
            return sorted(prose + short, key=lambda column: column.index) or repeated
        if self.table.names or len(prose) >= most:
            return prose
        if len(in_use) == 2 and prose and short and (in_use[0] in prose or short[0].words > 1):
            return in_use  # a question and its short answer
        remarks = [column for column in free if column.kind is Kind.PROSE and not column.is_filled]
        if doubtful := remarks + [column for column in short if column.words > 1]:
            raise self._which_text(prose + doubtful, fewest, most)
        return prose

    def _which_text(self, candidates: list[Column], fewest: int, most: int) -> Question:
        candidates = candidates[:_MAX_OFFERED]
        groups = [[column] for column in candidates] if fewest == 1 else []
        prose = [column for column in candidates if column.kind in TEXT_KINDS]
        if len(prose) > 1 and self.kind is not LabelKind.ENTITIES:
            groups.append(prose)
        readings = list(map(self.columns.reading, groups))
        if self.labelled and not self.table.names and not self.task and len(candidates) == self.table.width == 3:
            readings.append(("a query, a right and a wrong answer", {"task": "similarity"}))
        remedy = "" if readings else f" Name them with {option('text_column')}. {self.columns.describe()}"
        return ask(self.table.name, f"which columns hold the text?{remedy}", readings)

    def find_labels(self, sides: int) -> list[Column]:
        """Empty if no column can be the label."""
        if self.label:
            return [self.label]
        free = [column for column in self.columns.others(self.texts) if column.cells]
        if self.table.annotated:
            free = [own for own in self.columns.all if own.title in self.table.annotated and own not in self.texts]
            if len(free) == 1:
                return free
        fitting = [column for column in free if self._fits_the_task(column, free, sides)]
        flags = [column for column in free if column.is_flag and not column.is_verdict]
        # A column that is filled only where another says yes has the kinds of that class, and no label of its own.
        are_alike = len({len(column.cells) for column in flags if not column.is_constant}) <= 1
        are_all_flags = self.kind is None and len(flags) > 2 and are_alike and {*fitting} <= {*flags}
        if len(flags) > 1 and (self.kind is LabelKind.LABEL_SET or are_all_flags):
            return flags

        found = fitting if self.table.annotated else _by_their_names(fitting)
        if not found and len(free) == 1 and self.kind is not LabelKind.ANSWERS and free[0].kind is not Kind.NESTED:
            found = free if sides != 2 or headers.names_label(free[0].name) else []
        # Beside a question and its answer, a column is more likely a fact about them than their label.
        is_faq = sides == 2 and (self.texts[0].key in headers.QUERIES or self.texts[1].key in headers.REPLIES)
        facts = [own for own in found if not (headers.names_label(own.name) or own.is_flag or own.key == "score")]
        if len(found) < 2 and not (is_faq and facts) and (found or len(flags) < 2):
            return found

        others: list[Reading] = []
        if len(flags) > 1:
            shown = f"a label in each of {len(flags):,} columns such as {quoted(flags[0].title, flags[1].title)}"
            others.append((shown, {"task": "multilabel"}))
        if sides == 2:
            others.append((f"{example(self.texts)} with no label", {"label_column": ""}))
        raise self._which_label(found, others)

    def _which_label(self, candidates: list[Column], others: Sequence[Reading] = ()) -> Question:
        readings = [self.columns.reading(self.texts, column) for column in candidates[:_MAX_OFFERED]]
        return ask(self.table.name, "which column holds the label?", [*readings, *others])

    def _fits_the_task(self, column: Column, free: list[Column], sides: int) -> bool:
        if self.kind is LabelKind.ENTITIES:
            return self.columns.holds_entities(column)
        if self.kind is LabelKind.ANSWERS:
            return not column.name and column.kind is not Kind.IDS
        if self.kind is LabelKind.CHOICE and any(other.picks_among(sides - 1) for other in free[:50]):
            return column.picks_among(sides - 1)
        if self.table.annotated and column.kind is Kind.NESTED:
            return True
        return column.can_be_label and (self.kind is not LabelKind.NUMBER or column.kind is Kind.NUMBERS)

    def no_labels(self) -> Question:
        what = "answers" if self.kind is LabelKind.ANSWERS else "labels"
        problem = f"there is no column of {what}. Add one, or name it with {option('label_column')}."
        pairs = [self.texts] if len(self.texts) == 2 else []  # a title and its body
        pairs = pairs or [[*self.texts, column] for column in self.columns.prose(self.texts)[:_MAX_OFFERED]]
        readings = map(self.columns.reading, pairs if self.text_range == (1, 2) else [])
        return ask(self.table.name, f"{problem} {self.columns.describe()}", readings)

    def ask_about_other_texts(self, labels: list[Column], sides: int) -> None:
        """A column is not left out unasked if the label may depend on it."""
        if self.kind in (LabelKind.ENTITIES, LabelKind.ANSWERS):
            return
        free = [own for own in self.columns.others(self.texts + labels) if own.is_filled and not own.is_constant]
        free = [own for own in free if own.kind in (*TEXT_KINDS, Kind.NESTED) and not own.renames(labels[0])]
        new_texts = [column for column in free if column.adds_to(self.texts)]
        if self.kind is LabelKind.CHOICE:
            found = [column for column in free if column in new_texts or headers.names_qualifier(column.name)]
            with_them = found + self.texts
        else:
            is_stance = labels[0].key == "stance" or not headers.STANCES.isdisjoint(
                map(str.lower, labels[0].sample)
            )
            found = [own for own in free if own.is_qualifier or (is_stance and headers.names_topic(own.name))]
            # A pair may be two of three texts. Beside a question, a text may be its answer, and a number no label.
            is_named = self.label or headers.names_label(labels[0].name) or len(labels) > 1
            if sides == 2 or (self.texts[0].key in headers.QUERIES and not is_named):
                found = found or new_texts
            found = found or explain_conflicts(self.texts, labels, free)
            with_them = self.texts + found
        if found:
            readings = map(self.columns.reading, (self.texts, with_them))
            raise ask(self.table.name, f"does the label depend on column {found[0].title}?", readings)

    def ask_about_verdicts(self, label: Column) -> None:
        others = self.columns.others([*self.texts, label])
        if verdicts := [column for column in others if column.is_verdict and not column.renames(label)]:
            problem = f"column {verdicts[0].title} may reject or correct labels. If it does, mend those rows first."
            readings = [self.columns.reading(self.texts, column) for column in (label, *verdicts)]
            raise ask(self.table.name, problem, readings)


def _by_their_names(candidates: list[Column]) -> list[Column]:
    """Beside a column such as `category` or `score`, classes may be the label too, but nameless amounts are not."""
    found = [column for column in candidates if headers.names_label(column.name)]
    found += [column for column in candidates if column.key == "target" and column.kind is Kind.NUMBERS]
    topics = [column for column in candidates if headers.names_topic(column.name)]
    if len(named := found or topics) == 2 and named[0].renames(named[1]):  # such as `category` and `category_id`
        numbered = min(named, key=lambda column: column.kind is Kind.CLASSES)
        return _by_their_names([column for column in candidates if column is not numbered])
    classes = [own for own in candidates if own.is_filled and (own.is_flag or own.kind is not Kind.NUMBERS)]
    return found or (list(dict.fromkeys(topics + classes)) if topics else candidates)
