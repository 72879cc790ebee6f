"""Made-up BEIR folders."""

import json
from random import Random

from support.samples import HABITS, PLACES, WORDS, write


def write_beir(folder, documents, queries, **splits):
    """`documents` and `queries` are texts by id, and each split has grades by query and document."""
    for name, texts in (("corpus", documents), ("queries", queries)):
        lines = (json.dumps({"_id": key, "title": "", "text": text}) + "\n" for key, text in texts.items())
        write(folder / f"{name}.jsonl", "".join(lines))
    for name, qrels in splits.items():
        lines = [f"{query}\t{key}\t{grade}\n" for query, own in qrels.items() for key, grade in own.items()]
        write(folder / "qrels" / f"{name}.tsv", "query-id\tcorpus-id\tscore\n" + "".join(lines))
    return folder


def random_texts(count, seed=0, words=(3, 9)):
    random = Random(seed)
    return [" ".join(random.choices(WORDS, k=random.randint(*words))) for _ in range(count)]


def habits_folder(folder):
    """A query names an animal, and its documents name only the next animal's habit. Shared words mislead."""
    animals = list(HABITS)
    documents = {
        f"{animal}-{place}": f"{' '.join(HABITS[animal])} {place}" for animal in HABITS for place in PLACES
    }
    queries = {f"{animal}?{place}": f"the {animal} in the {place}" for animal in HABITS for place in PLACES}

    def split(places):
        return {
            f"{animal}?{place}": {f"{animals[number - 1]}-{other}": 1 for other in PLACES}
            for number, animal in enumerate(animals)
            for place in places
        }

    return write_beir(
        folder, documents, queries, train=split(PLACES[:6]), dev=split(PLACES[6:7]), test=split(PLACES[7:])
    )
