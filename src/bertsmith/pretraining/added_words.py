"""Extending a model's vocabulary with a corpus's words."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.data.texts import Source
from bertsmith.errors import InputError
from bertsmith.nn.bert import PretrainingBert
from bertsmith.notes import counted, note, option, warn
from bertsmith.pretraining.corpus import CorpusPart, prepare
from bertsmith.text.tokenizer import Tokenizer

_WORD_SAMPLE_TOKENS = 2**23
# A rarer word would keep its initial vector, which carries less than its pieces do.
_MIN_WORD_COUNT = 5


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
