"""Made-up text and vocabularies."""

from random import Random

from bertsmith.data.texts import open_source
from bertsmith.options import ReadOptions
from bertsmith.pretraining.corpus import prepare
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary import Vocabulary

SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
HABITS = {
    "cat": ("drinks", "milk"),
    "dog": ("buries", "bones"),
    "owl": ("hunts", "mice"),
    "bee": ("makes", "honey"),
    "cow": ("chews", "grass"),
    "hen": ("lays", "eggs"),
}
PLACES = ("barn", "field", "forest", "garden", "valley", "village", "meadow", "orchard")
WORDS = (*HABITS, *(word for habit in HABITS.values() for word in habit), *PLACES, "the", "in", ".")
MARKUP = '😀</script><img src=x onerror="document.title=1"><u>'
# The smallest network that has all of BERT's parts, for tests in which it need not learn.
SPECK = {"layers": 1, "hidden": 16, "heads": 2, "max_length": 32, "batch_tokens": 256, "precision": "fp32"}


def story(documents, seed=0):
    """An animal decides the next two words, and each document keeps to one place."""
    random, texts = Random(seed), []
    for _ in range(documents):
        place = random.choice(PLACES)
        animals = random.choices(list(HABITS), k=8)
        texts.append("\n".join(f"The {animal} {' '.join(HABITS[animal])} in the {place}." for animal in animals))
    return texts


def tokenizer_of(*tokens, **settings):
    return Tokenizer(Vocabulary((*SPECIALS, *tokens), **settings))


def numbered_tokenizer(words):
    """The word `w7` has the id 7."""
    return tokenizer_of(*(f"w{index}" for index in range(len(SPECIALS), len(SPECIALS) + words)))


def numbered_documents(shapes):
    """Documents with these sentence lengths. No word repeats, so token i of the corpus has the id i + 5."""
    words = (f"w{index}" for index in range(len(SPECIALS), 10**9))
    return ["\n".join(" ".join(next(words) for _ in range(size)) for size in shape) for shape in shapes]


def corpus_of(texts, tokenizer):
    return prepare(open_source(None, texts, ReadOptions()), tokenizer)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
