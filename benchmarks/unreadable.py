"""How many texts of real data sets each vocabulary turns away as unreadable.

python benchmarks/unreadable.py ../shared/data [MODEL_OR_VOCABULARY ...]
"""

import argparse
import re
from pathlib import Path

from bertsmith.data.labelled import read_dataset
from bertsmith.data.tables.roles import ColumnSchema
from bertsmith.options import ReadOptions
from bertsmith.text.readability import UNREADABLE, why_unreadable
from bertsmith.text.tokenizer import Tokenizer

ENGLISH = (
    *("sst2/dev.tsv", "mrpc/dev.tsv", "cola/dev.tsv", "goemotions/dev.tsv", "banking77/test.csv"),
    *("chemprot/dev.txt", "wnut17/*dev*", "stsb/*dev*"),
)
CHINESE = ("chnsenticorp/dev.tsv", "resume_ner/*dev*", "cmrc2018/*trial*", "zh_pairs/*", "zh_news/*")
VOCABULARIES = (
    *("sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-cased", "FacebookAI/roberta-base"),
    *("answerdotai/ModernBERT-base", "google-bert/bert-base-chinese", "google-bert/bert-base-multilingual-cased"),
    "FacebookAI/xlm-roberta-base",
)
MOST_ROWS = 3000


def texts_of(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    texts: dict[str, None] = {}
    for pattern in patterns:
        data = read_dataset(min(folder.glob(pattern)), None, ReadOptions(), ColumnSchema())
        texts |= dict.fromkeys(text for example in data.examples[:MOST_ROWS] for text in example.texts)
    return list(texts)


def is_mostly_hanzi(text: str) -> bool:
    return len(re.findall("[\u4e00-\u9fff]", text)) > len(re.findall("[A-Za-z]", text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("vocabularies", nargs="*", default=VOCABULARIES)
    arguments = parser.parse_args()
    languages = {"English": texts_of(arguments.data, ENGLISH), "Chinese": texts_of(arguments.data, CHINESE)}
    languages["Chinese"] = list(filter(is_mostly_hanzi, languages["Chinese"]))
    for name in arguments.vocabularies:
        tokenizer = Tokenizer.load(name)
        for language, texts in languages.items():
            by_verdict: dict[bool, list[str]] = {True: [], False: []}
            for text, ids in zip(texts, tokenizer.pieces(texts), strict=True):
                by_verdict[why_unreadable(tokenizer, text, ids) == UNREADABLE].append(text)
            exceptions = [text[:30] for text in min(by_verdict.values(), key=len)[:8]]
            print(f"{name}, {language}: {len(by_verdict[True]):,} of {len(texts):,} unreadable. {exceptions}")


if __name__ == "__main__":
    main()
