"""`--add-words`: giving a corpus's most wastefully split words tokens of their own."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from bertsmith.corpus.parts import CorpusPart
from bertsmith.nn.bert import PretrainingBert
from bertsmith.notes import counted, note, warn
from bertsmith.store.folder import TrainedBert
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary import CONTINUATION, Vocabulary

_SAMPLE_TOKENS = 2**23
# A rarer word would keep its starting vector, which says less than its pieces do.
_FEWEST_USES = 5
_SHOWN = 5


def with_words_added(model: TrainedBert, text: CorpusPart, wanted: int) -> TrainedBert:
    vocabulary, sample = model.tokenizer.vocabulary, text.only(text.spread_runs(_SAMPLE_TOKENS))
    waste = {
        pieces: uses * (len(pieces) - 1)
        for pieces, uses in _split_words(sample, vocabulary).items()
        if uses >= _FEWEST_USES and any(map(str.isalpha, _spelling(pieces, vocabulary)))
    }
    chosen = sorted(waste, key=lambda pieces: (-waste[pieces], pieces))[:wanted]
    words = tuple(_spelling(pieces, vocabulary) for pieces in chosen)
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


def _split_words(text: CorpusPart, vocabulary: Vocabulary) -> Counter[tuple[int, ...]]:
    continues, edges = np.array(vocabulary.continues), text.corpus.sentence_edges
    words: Counter[tuple[int, ...]] = Counter()
    for start, end in zip(edges[text.starts], edges[text.ends], strict=True):
        ids = text.corpus.tokens[start:end]
        cuts = np.append(np.flatnonzero(~continues[ids]), len(ids))
        words.update(tuple(ids[cuts[n] : cuts[n + 1]].tolist()) for n in np.flatnonzero(np.diff(cuts) > 1))
    return words


def _spelling(pieces: tuple[int, ...], vocabulary: Vocabulary) -> str:
    return "".join(vocabulary.tokens[piece].removeprefix(CONTINUATION) for piece in pieces)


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
