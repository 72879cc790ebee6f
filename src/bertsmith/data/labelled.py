"""Moved."""

from bertsmith.data.dataset import read_dataset as read_dataset
from bertsmith.labels import ColumnSchema as ColumnSchema
from bertsmith.labels import Dataset as Dataset
from bertsmith.labels import Example as Example
from bertsmith.labels import PairsDataset as PairsDataset
from bertsmith.options import ReadOptions as ReadOptions
from bertsmith.search.judgements import BeirFolder as BeirFolder
from bertsmith.search.judgements import Judgements as Judgements
from bertsmith.search.judgements import read_judgements as read_judgements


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
