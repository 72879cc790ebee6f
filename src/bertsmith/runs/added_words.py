"""`--add-words`: giving a corpus's most wastefully split words tokens of their own."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from bertsmith.corpus.parts import CorpusPart
from bertsmith.errors import InputError
from bertsmith.nn.bert import PretrainingBert
from bertsmith.notes import counted, note, warn
from bertsmith.store.folder import TrainedBert
from bertsmith.text.spelling import Spelling
from bertsmith.text.tokenizer import Tokenizer

_SAMPLE_TOKENS = 2**23
# A rarer word would keep its starting vector, which says less than its pieces do.
_FEWEST_USES = 5
_SHOWN = 5


def check_can_add_words(model: TrainedBert) -> None:
    if pipeline := model.tokenizer.vocabulary.pipeline:
        raise InputError(
            f"--add-words works only with BERT's own tokenizer, and {model.name} has a {pipeline.kind} tokenizer "
            "with other rules. Leave it out."
        )


def with_words_added(model: TrainedBert, text: CorpusPart, wanted: int) -> TrainedBert:
    vocabulary, spelling = model.tokenizer.vocabulary, model.tokenizer.spelling
    sample = text.only(text.spread_runs(_SAMPLE_TOKENS))
    waste = {
        pieces: uses * (len(pieces) - 1)
        for pieces, uses in _split_words(sample, spelling).items()
        if uses >= _FEWEST_USES and any(map(str.isalpha, spelling.text(pieces)))
    }
    chosen = sorted(waste, key=lambda pieces: (-waste[pieces], pieces))[:wanted]
    words = tuple(spelling.text(pieces).strip() for pieces in chosen)
    if len(words) < wanted:
        warn(
            f"Of the {wanted:,} words to add, the corpus has only {len(words):,} that are split and stand "
            f"{_FEWEST_USES} times or more. Hanzi always stay single."
        )
    if not words:
        return model
    saved = sum(waste[pieces] for pieces in chosen) / sample.tokens
    shown = ", ".join(words[:_SHOWN])
    note(f"Added {counted(len(words), 'word')}, first {shown}. That saves {saved:.1%} of the tokens.")
    tokenizer = Tokenizer(replace(vocabulary, lines=vocabulary.tokens + words))
    return replace(model, tokenizer=tokenizer, network=_grown(model.network, len(vocabulary.tokens), chosen))


def _split_words(text: CorpusPart, spelling: Spelling) -> Counter[tuple[int, ...]]:
    edges = text.corpus.sentence_edges
    words: Counter[tuple[int, ...]] = Counter()
    for start, end in zip(edges[text.starts], edges[text.ends], strict=True):
        ids = text.corpus.tokens[start:end].astype(np.int64)
        cuts = np.append(np.flatnonzero(spelling.word_starts(ids)), len(ids))
        words.update(tuple(ids[cuts[n] : cuts[n + 1]].tolist()) for n in np.flatnonzero(np.diff(cuts) > 1))
    return words


def _grown(network: PretrainingBert, kept: int, words: list[tuple[int, ...]]) -> PretrainingBert:
    """Each word's vector and output bias start at the mean of its pieces'. They take the place of spare rows."""
    tensors = network.state_dict()
    for name in ("bert.embeddings.tokens", "masked_word.bias"):
        means = torch.stack([tensors[name][list(pieces)].mean(0) for pieces in words])
        tensors[name] = torch.cat([tensors[name][:kept], means])
    with torch.device("meta"):
        grown = PretrainingBert(replace(network.config, vocab_size=kept + len(words)))
    grown.load_state_dict(tensors, assign=True)
    return grown
