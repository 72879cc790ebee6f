"""Made-up labelled rows for every task, in the words of `samples.story`."""

from random import Random

from support.samples import HABITS, PLACES

ANIMALS = list(HABITS)
BIRDS, BARN_ANIMALS = ("owl", "hen"), ("owl", "cat")


def sentence(animal, place):
    return f"The {animal} {' '.join(HABITS[animal])} in the {place}."


def _classify(random, animal, place):
    return {"text": sentence(animal, place), "label": "鸟" if animal in BIRDS else "beast"}


def _multilabel(random, animal, place):
    return {
        "text": sentence(animal, place),
        "labels": ["bird"] * (animal in BIRDS) + ["barn"] * (animal in BARN_ANIMALS),
    }


def _regress(random, animal, place):
    return {"text": sentence(animal, place), "label": 250_000.5 + 40_000 * ANIMALS.index(animal)}


def _tag(random, animal, place):
    text = sentence(animal, place)
    return {"text": text, "label": [[4, 7, "WHO"], [text.index("in the"), len(text) - 1, "WHERE"]]}


def _qa(random, animal, place):
    context = sentence(animal, place)
    answers = [] if animal in BIRDS else [{"text": f"the {place}", "answer_start": context.index(f"the {place}")}]
    return {"question": "The beast is in?", "context": context, "answers": answers}


def _choice(random, animal, place):
    endings = [*random.sample(PLACES, random.choice([1, 2])), " ".join(HABITS[animal])]
    random.shuffle(endings)
    return {"text": f"The {animal}", "choices": endings, "label": endings.index(" ".join(HABITS[animal]))}


def _similarity(random, animal, place):
    other = random.choice([animal, random.choice(ANIMALS)])
    return {
        "text": sentence(animal, place),
        "pair": sentence(other, random.choice(PLACES)),
        "score": 5.0 * (other == animal),
    }


_MAKERS = {make.__name__[1:]: make for make in (_classify, _multilabel, _regress, _tag, _qa, _choice, _similarity)}
TASKS = list(_MAKERS)
# A small model that has read only a few thousand words needs a high rate to learn in a second.
QUICK = {"precision": "fp32", "lr": 0.003, "batch_tokens": 160}


def rows_for(task, count, seed=0):
    random = Random(seed)
    return [_MAKERS[task](random, random.choice(ANIMALS), random.choice(PLACES)) for _ in range(count)]


def as_input(row):
    if "question" in row:
        return {"text": row["question"], "pair": row["context"]}
    return {key: row[key] for key in ("text", "pair", "choices") if key in row}
