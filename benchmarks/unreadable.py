"""How many texts of real data sets each vocabulary refuses as unreadable.

    python benchmarks/unreadable.py DATA [MODEL_OR_VOCABULARY...]

It takes up to 3,000 rows each of eight English and five Chinese sets. A Chinese text has more hanzi than Latin
letters. Those that pass with an English vocabulary are mostly measurements and product codes.
"""

import re
from pathlib import Path

from common import argument_parser
from readers import read_labelled

from bertsmith import Tokenizer
from bertsmith.text.tokenizer import UNREADABLE, why_unreadable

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
        data = read_labelled(min(folder.glob(pattern)))
        texts |= dict.fromkeys(text for example in data.examples[:MOST_ROWS] for text in example.texts)
    return list(texts)


def is_mostly_hanzi(text: str) -> bool:
    return len(re.findall("[\u4e00-\u9fff]", text)) > len(re.findall("[A-Za-z]", text))


def main() -> None:
    parser = argument_parser(__doc__, "data")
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
