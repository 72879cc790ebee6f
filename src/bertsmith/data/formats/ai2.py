"""AI2's multiple-choice files, such as ARC and CommonsenseQA, which nest the choices in the question."""

from bertsmith.data.table import Records, Table
from bertsmith.notes import Counts


def read(table: Table, labelled: bool) -> Table | None:
    first = (table.sample[0].fields or {}).get("question")
    if not (isinstance(first, dict) and {"stem", "choices"} <= first.keys()):
        return None
    numbered = []
    for row in table.rows(Counts()):
        fields = dict(row.fields or {})
        if isinstance(question := fields.get("question"), dict):
            fields |= {"question": question.get("stem"), "choices": question.get("choices")}
        numbered.append((row.number, fields))
    return Records.like(table, table.kind, numbered)
