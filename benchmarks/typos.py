"""How well `predict --task likelihood` finds one typo in a short sentence of Wikipedia.

    python benchmarks/typos.py DATA

An English typo drops a letter of a word, or swaps two. A Chinese one replaces a hanzi by another of the text, drawn
by frequency and not by sound. Each sentence is also scored as it was, and without its final punctuation, to count
false alarms.
"""

import logging
import re
from pathlib import Path
from random import Random
from statistics import fmean

from common import argument_parser
from readers import read_corpus

import bertsmith
from bertsmith.text.learning import split_sentences

# The model, the text, the length of a sentence, and the words that can get a typo.
LANGUAGES = {
    "English": ("google-bert/bert-base-uncased", "enwiki/valid", range(50, 110), re.compile(r"\b[a-z]{3,}\b")),
    "Chinese": ("google-bert/bert-base-chinese", "zhwiki", range(15, 30), re.compile("[\u4e00-\u9fff]")),
}


def misspell(word: str, others: list[str], random: Random) -> str:
    while True:
        at = random.randrange(max(1, len(word) - 1))
        swapped, dropped = word[:at] + word[at : at + 2][::-1] + word[at + 2 :], word[:at] + word[at + 1 :]
        if (typo := random.choice(others if len(word) == 1 else (swapped, dropped))) != word:
            return typo


def measure(data: Path, language: str, count: int) -> list[float]:
    name, folder, lengths, unit = LANGUAGES[language]
    sentences = [s for text in read_corpus(data / folder) for s in split_sentences(text) if len(s) in lengths]
    random, model, outcomes = Random(1), bertsmith.load(name), []
    sentences = random.sample(list(filter(unit.search, sentences)), count)
    others = unit.findall(" ".join(sentences))
    for sentence in sentences:
        word = random.choice(list(unit.finditer(sentence)))
        typo = sentence[: word.start()] + misspell(word[0], others, random) + sentence[word.end() :]
        unclosed = re.sub(r"\W+$", "", sentence)
        results = model.predict([typo, sentence, unclosed], task="likelihood")
        found, clean, of_unclosed = (result["suspects"] or [] for result in results)
        hits = [suspect["start"] <= word.start() < suspect["end"] for suspect in found]
        first = bool(hits) and hits[0]
        corrected = first and found[0]["suggestions"][0]["token"] == word[0]
        last_word = any(suspect["end"] == len(unclosed) for suspect in of_unclosed)
        outcomes.append((any(hits), first, corrected, not all(hits), bool(clean), last_word))
    return list(map(fmean, zip(*outcomes, strict=True)))


def main() -> None:
    parser = argument_parser(__doc__, "data")
    parser.add_argument("--sentences", type=int, default=200)
    parser.add_argument("--language", choices=LANGUAGES, action="append")
    arguments = parser.parse_args()
    logging.getLogger("bertsmith").disabled = True
    print("| | A suspect | The first suspect | First, and corrected | Another word is a suspect ", end="")
    print("| Clean, with a suspect | Unclosed, with its last word a suspect |\n" + "|---" * 7 + "|")
    for language in arguments.language or LANGUAGES:
        fractions = measure(arguments.data, language, arguments.sentences)
        print(f"| {language} | {' | '.join(f'{fraction:.0%}' for fraction in fractions)} |", flush=True)


if __name__ == "__main__":
    main()
