"""Learning a vocabulary from a corpus, and extending a model's vocabulary with a corpus's words."""

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.output import claim_output
from bertsmith.checkpoint.record import VOCABULARY, Record
from bertsmith.data.texts import Source, open_source
from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.files.cache import cached
from bertsmith.files.paths import hash_values, protecting_inputs
from bertsmith.nn.bert import PretrainingBert
from bertsmith.notes import Counts, counted, note, option, warn, warn_counts
from bertsmith.options import VocabOptions
from bertsmith.pretraining.corpus import CorpusPart, prepare
from bertsmith.text.learning import KINDS, MOST_TOKENS, learn_vocabulary
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary import Vocabulary
from bertsmith.text.vocabulary_files import read_token_lines, write_token_lines, write_vocabulary

# Raise it when the same text would give another vocabulary.
_CACHE_VERSION = 4
_MIN_VOCAB_SIZE = 8
_WORD_SAMPLE_TOKENS = 2**23
# A rarer word would keep its initial vector, which carries less than its pieces do.
_MIN_WORD_COUNT = 5


@protecting_inputs()
def train_vocab(options: VocabOptions) -> Tokenizer:
    check_choice(option("kind"), options.kind, KINDS)
    check_range(option("min_count"), options.min_count, 1, 2**31)
    if options.min_count > 1 and options.kind != "whitespace":
        raise InputError(
            f"{option('min_count')} goes with {option('kind', 'whitespace')}. "
            f"To limit {option('kind', options.kind)}, use {option('vocab_size')}."
        )
    source = open_source(options.corpus, options.texts, options.reading)
    skipped = Counts()
    with nullcontext() if options.output is None else claim_output(options.output) as output:
        if output and output.previous and output.previous.kind != VOCABULARY:
            raise InputError(
                f"{output.folder} holds a model, which another vocabulary would ruin. Use a new folder."
            )
        vocabulary = _learn(source, options.kind, options.vocab_size, options.cased, skipped, options.min_count)
        if output:
            stored = {"kind": options.kind, "vocab_size": len(vocabulary.lines), "cased": not vocabulary.lowercase}
            with output.saving(Record(VOCABULARY, options=stored, hashes={"data": source.fingerprint})) as folder:
                write_vocabulary(folder, vocabulary)
    warn_counts(skipped)
    return Tokenizer(vocabulary)


def cached_vocabulary(source: Source, size: int | None, cased: bool) -> Vocabulary:
    """The corpus's WordPiece vocabulary, learned only the first time."""

    def build(folder: Path) -> None:
        # What is skipped is reported once, when the corpus is tokenized.
        write_token_lines(folder / "vocab.txt", _learn(source, "wordpiece", size, cased, Counts()))

    key = hash_values(_CACHE_VERSION, source.fingerprint, size, cased)
    folder = cached("vocabulary", key, build, [stamp.path for stamp in source.stamps])
    return Vocabulary(read_token_lines(folder / "vocab.txt"), lowercase=not cased)


def _learn(
    source: Source, kind: str, size: int | None, cased: bool, skipped: Counts, min_count: int = 1
) -> Vocabulary:
    if size is not None:
        check_range(option("vocab_size"), size, _MIN_VOCAB_SIZE, MOST_TOKENS)
    note(f"Learning a vocabulary from {source.name}.")
    return learn_vocabulary(texts_of(source, skipped), source.name, kind, size, cased, min_count)


def texts_of(source: Source, skipped: Counts | None = None) -> Iterator[str]:
    """Yields each paragraph, and each text of a pair."""
    for passage in source.passages(Counts() if skipped is None else skipped):
        yield from filter(None, (passage.text, passage.pair))


def add_words(model: TrainedBert, source: Source, count: int | None) -> TrainedBert:
    """Returns the model with a new token for each of the `count` words whose splitting costs the most tokens."""
    if not count:
        return model
    vocabulary, spelling = model.tokenizer.vocabulary, model.tokenizer.spelling
    if vocabulary.pipeline:
        raise InputError(
            f"{option('add_words')} works only with BERT's own tokenizer, and {model.name} has a "
            f"{vocabulary.pipeline.kind} tokenizer with other rules. Leave it out."
        )
    sample = CorpusPart.whole(prepare(source, model.tokenizer)).sample(_WORD_SAMPLE_TOKENS)
    split_words: Counter[tuple[int, ...]] = Counter()
    for ids in sample.chunk_tokens():
        cuts = np.append(np.flatnonzero(spelling.word_starts(ids.astype(np.int64))), len(ids))
        split_words.update(tuple(ids[cuts[n] : cuts[n + 1]].tolist()) for n in np.flatnonzero(np.diff(cuts) > 1))
    savings = {
        pieces: occurrences * (len(pieces) - 1)
        for pieces, occurrences in split_words.items()
        if occurrences >= _MIN_WORD_COUNT and any(map(str.isalpha, spelling.text(pieces)))
    }
    chosen = sorted(savings, key=lambda pieces: (-savings[pieces], pieces))[:count]
    words = tuple(spelling.text(pieces).strip() for pieces in chosen)
    if len(words) < count:
        warn(
            f"Of the {count:,} words to add, the corpus has only {len(words):,} that are split and occur "
            f"{_MIN_WORD_COUNT} times or more. Chinese characters are never merged."
        )
    if not words:
        return model
    saved = sum(savings[pieces] for pieces in chosen) / sample.tokens
    note(
        f"Added {counted(len(words), 'word')}, first {', '.join(words[:5])}. That saves {saved:.1%} of the tokens."
    )
    tokenizer = Tokenizer(replace(vocabulary, lines=vocabulary.tokens + words))
    return replace(
        model, tokenizer=tokenizer, network=_resize_embeddings(model.network, len(vocabulary.tokens), chosen)
    )


def _resize_embeddings(network: PretrainingBert, kept: int, words: list[tuple[int, ...]]) -> PretrainingBert:
    """Each word's embedding and output bias start at the mean of its pieces'. They replace any spare rows."""
    tensors = network.state_dict()
    for name in ("bert.embeddings.tokens", "masked_word.bias"):
        means = torch.stack([tensors[name][list(pieces)].mean(0) for pieces in words])
        tensors[name] = torch.cat([tensors[name][:kept], means])
    with torch.device("meta"):
        resized = PretrainingBert(replace(network.config, vocab_size=kept + len(words)))
    resized.load_state_dict(tensors, assign=True)
    return resized
