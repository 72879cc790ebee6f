"""Made-up labelled rows for every task, in the words of `samples.story`, and how a task encodes one row."""

from collections import Counter
from random import Random

from bertsmith.notes import Counts
from bertsmith.text.tokenizer import CountingTokenizer
from support.samples import HABITS, PLACES

ANIMALS = list(HABITS)
BIRDS, BARN_ANIMALS = ("owl", "hen"), ("owl", "cat")


def sentence(animal, place):
    return f"The {animal} {' '.join(HABITS[animal])} in the {place}."


def _classify(random, animal, place, tail):
    return {"text": sentence(animal, place) + tail, "label": "鸟" if animal in BIRDS else "beast"}


def _multilabel(random, animal, place, tail):
    return {
        "text": sentence(animal, place) + tail,
        "labels": ["bird"] * (animal in BIRDS) + ["barn"] * (animal in BARN_ANIMALS),
    }


def _regress(random, animal, place, tail):
    return {"text": sentence(animal, place) + tail, "label": 250_000.5 + 40_000 * ANIMALS.index(animal)}


def _tag(random, animal, place, tail):
    text = sentence(animal, place)
    return {"text": text + tail, "label": [[4, 7, "WHO"], [text.index("in the"), len(text) - 1, "WHERE"]]}


def _qa(random, animal, place, tail):
    context = sentence(animal, place) + tail
    answers = [] if animal in BIRDS else [{"text": f"the {place}", "answer_start": context.index(f"the {place}")}]
    return {"question": "The beast is in?", "context": context, "answers": answers}


def _choice(random, animal, place, tail):
    habit = " ".join(HABITS[animal])
    choices = [*random.sample(PLACES, random.choice([1, 2])), habit]
    random.shuffle(choices)
    return {"text": f"The {animal} {place}{tail}", "choices": choices, "label": choices.index(habit)}


def _similarity(random, animal, place, tail):
    other = random.choice([animal, random.choice(ANIMALS)])
    return {
        "text": sentence(animal, place) + tail,
        "pair": sentence(other, random.choice(PLACES)) + tail,
        "score": 5.0 * (other == animal),
    }


_MAKERS = {make.__name__[1:]: make for make in (_classify, _multilabel, _regress, _tag, _qa, _choice, _similarity)}
TASKS = list(_MAKERS)
# A small model that has read only a few thousand words needs a high rate to learn in a second.
QUICK = {"precision": "fp32", "lr": 0.003, "batch_tokens": 160}


def rows_for(task, count, seed=0):
    """No two rows have the same text, in one draw or in draws with different seeds."""
    random, drawn, rows = Random(seed), Counter(), []
    for _ in range(count):
        animal, place = random.choice(ANIMALS), random.choice(PLACES)
        tail = _tail(drawn[animal, place], seed, shift=ANIMALS.index(animal) + PLACES.index(place))
        drawn[animal, place] += 1
        rows.append(_MAKERS[task](random, animal, place, tail))
    return rows


def _tail(number, seed, shift):
    """Spells both numbers in places, usually two. `shift` spreads the words evenly over the labels."""
    digits = [(int(digit) + shift) % 8 for digit in f"{512 * (seed // 8) + number:o}"]
    digits.append((sum(digits) + shift + seed) % 8)
    return "".join(f" {PLACES[digit]}" for digit in digits)


def as_input(row):
    if "question" in row:
        return {"text": row["question"], "pair": row["context"]}
    return {key: row[key] for key in ("text", "pair", "choices") if key in row}


def windows_of(task, *texts):
    return task.encode(texts, CountingTokenizer(task.tokenizer), Counts())


def training_examples(task, texts, label):
    """Returns the row's training examples, and the codes of the events that encoding its label counted."""
    counts = Counts()
    examples = task.encode_label(windows_of(task, *texts), label, counts)
    return examples, [event.code for event in counts]
