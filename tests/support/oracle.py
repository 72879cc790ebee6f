"""`transformers`, as the independent reference."""

import numpy as np
import torch
import transformers

from bertsmith.checkpoint.folder import TrainedBert, read_model
from bertsmith.checkpoint.head import Head, HeadSettings
from bertsmith.files.model_files import ModelFiles
from bertsmith.nn.batch import pack
from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.config import BertConfig
from bertsmith.tasks.task import task_class
from support.samples import SPECIALS, WORDS, tokenizer_of, write

TOKENS = (*SPECIALS, *WORDS)


def random_reference(kind=transformers.BertForPreTraining, **changes):
    """Every tensor is random, norms and biases too, so that none can be swapped or dropped unseen."""
    shape = {
        "vocab_size": len(TOKENS),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 48,
        "max_position_embeddings": 300,
    }
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = kind(transformers.BertConfig(**shape | changes, attn_implementation="eager"))
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def save_reference(model, folder, tokens=TOKENS, **options):
    model.save_pretrained(folder, **options)
    write(folder / "vocab.txt", "\n".join(tokens) + "\n")
    write(folder / "tokenizer_config.json", '{"do_lower_case": true, "tokenizer_class": "BertTokenizer"}')
    return folder


def open_ours(folder):
    model, _ = read_model(ModelFiles.locate(folder))
    model.network.eval()
    return model


def padded(packed, values, filler=0):
    grid = np.full((len(packed.lengths), packed.lengths.max()), filler)
    grid[packed.text_of_row, packed.positions] = values
    return torch.from_numpy(grid)


def padded_inputs(packed, pad_id=0):
    return {
        "input_ids": padded(packed, packed.ids, pad_id),
        "token_type_ids": padded(packed, packed.segments),
        "attention_mask": padded(packed, 1),
    }


@torch.no_grad()
def assert_same_logits(ours, reference, packed, tolerance):
    inputs = padded_inputs(packed)
    expected = reference(**inputs)
    vectors = ours.network.bert.encode(packed)
    words = ours.network.word_logits(vectors, ours.network.config.vocab_size)
    exactness = {"atol": tolerance, "rtol": 0}
    torch.testing.assert_close(words, expected.prediction_logits[inputs["attention_mask"].bool()], **exactness)
    torch.testing.assert_close(
        ours.network.next_logits(vectors[packed.starts]), expected.seq_relationship_logits, **exactness
    )


def random_batch(lengths, seed=0, words=None):
    generator = np.random.default_rng(seed)
    texts = [generator.integers(len(SPECIALS), words or len(TOKENS), length) for length in lengths]
    return pack(texts, [generator.integers(1, length + 1) for length in lengths])


def untrained_task(task, tokens, length=64, **settings):
    """For tests of what goes into the network and of what is made of its outputs."""
    tokenizer = tokenizer_of(*tokens)
    config = BertConfig(
        vocab_size=len(tokenizer), hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    model = TrainedBert("untrained", PretrainingBert(config), tokenizer, positions=length)
    return task_on(model, task, length, **settings)


def task_on(model, task, length, **settings):
    return task_class(task)(model, Head.new(model.network.bert, HeadSettings(task, length, **settings)))
