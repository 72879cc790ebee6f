"""How well `predict --task likelihood` finds one slip in a sentence: the table in docs/figures-accuracy.md.

    python benchmarks/typos.py DATA

An English slip drops a letter of a word, or swaps two. A Chinese one puts another hanzi of the text in a hanzi's
place, drawn by frequency. Each sentence is also scored as it was, and without its final punctuation, to count false
alarms.
"""

import argparse
import logging
import re
from collections import Counter
from pathlib import Path
from random import Random
from statistics import fmean

import bertsmith
from bertsmith.data.sources import open_source
from bertsmith.options import ReadOptions
from bertsmith.text.learning import split_sentences

# The model, the text, the length of a sentence, and what a slip can hit.
LANGUAGES = {
    "English": ("google-bert/bert-base-uncased", "enwiki/valid", range(50, 110), re.compile(r"\b[a-z]{3,}\b")),
    "Chinese": ("google-bert/bert-base-chinese", "zhwiki", range(15, 30), re.compile("[\u4e00-\u9fff]")),
}


def slipped(word: str, others: list[str], random: Random) -> str:
    while True:
        at = random.randrange(max(1, len(word) - 1))
        swapped, dropped = word[:at] + word[at : at + 2][::-1] + word[at + 2 :], word[:at] + word[at + 1 :]
        if (slip := random.choice(others if len(word) == 1 else (swapped, dropped))) != word:
            return slip


def measure(data: Path, language: str, count: int) -> list[float]:
    name, folder, lengths, unit = LANGUAGES[language]
    passages = open_source(data / folder, None, ReadOptions()).passages(Counter())
    sentences = [s for passage in passages for s in split_sentences(passage.text) if len(s) in lengths]
    random, model, outcomes = Random(1), bertsmith.load(name), []
    sentences = random.sample(list(filter(unit.search, sentences)), count)
    others = unit.findall(" ".join(sentences))
    for sentence in sentences:
        word = random.choice(list(unit.finditer(sentence)))
        typo = sentence[: word.start()] + slipped(word[0], others, random) + sentence[word.end() :]
        unclosed = re.sub(r"\W+$", "", sentence)
        answers = model.predict([typo, sentence, unclosed], task="likelihood")
        found, clean, of_unclosed = (answer["suspects"] or [] for answer in answers)
        hits = [suspect["start"] <= word.start() < suspect["end"] for suspect in found]
        first = bool(hits) and hits[0]
        corrected = first and found[0]["suggestions"][0]["token"] == word[0]
        last_word = any(suspect["end"] == len(unclosed) for suspect in of_unclosed)
        outcomes.append((any(hits), first, corrected, not all(hits), bool(clean), last_word))
    return list(map(fmean, zip(*outcomes, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sentences", type=int, default=200)
    parser.add_argument("--language", choices=LANGUAGES, action="append")
    arguments = parser.parse_args()
    logging.getLogger("bertsmith").disabled = True
    print("| | A suspect | The first suspect | First, and corrected | Another word is a suspect ", end="")
    print("| Clean, with a suspect | Unclosed, with its last word a suspect |\n" + "|---" * 7 + "|")
    for language in arguments.language or LANGUAGES:
        shares = measure(arguments.data, language, arguments.sentences)
        print(f"| {language} | {' | '.join(f'{share:.0%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
