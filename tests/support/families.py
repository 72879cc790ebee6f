"""Tiny random models of each family, made by `transformers`."""

import inspect
from itertools import cycle

import torch
import transformers

from bertsmith.nn.pruned import record_shapes, sublayers_of
from support.oracle import TOKENS, open_ours, padded_inputs, random_batch, save_reference

# Long enough for MPNet's farthest bucket, and for ModernBERT's window to be taken in tiles.
BATCH = random_batch([2, 200, 17, 17, 60])
_BERT_SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 302,
}
_MODERN_IDS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
_MODERN = _BERT_SHAPE | _MODERN_IDS | {"num_hidden_layers": 4, "local_attention": 8}
_BIASES = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)
# The prefix of the family's classes, and a config.
VARIANTS = {
    "bert": ("Bert", _BERT_SHAPE),
    "roberta": ("Roberta", _BERT_SHAPE),
    "xlm-roberta": ("XLMRoberta", _BERT_SHAPE | {"hidden_act": "relu"}),
    "camembert": ("Camembert", _BERT_SHAPE),
    "distilbert": ("DistilBert", {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}),
    "mpnet": ("MPNet", _BERT_SHAPE),
    "modernbert": ("ModernBert", _MODERN | {"classifier_pooling": "mean"}),
    "modernbert with biases": ("ModernBert", _MODERN | _BIASES | {"global_attn_every_n_layers": 2}),
    "electra": ("Electra", _BERT_SHAPE | {"embedding_size": 16}),
    "ernie": ("Ernie", _BERT_SHAPE | {"use_task_id": True}),
}


def reference_class(variant, suffix):
    return getattr(transformers, VARIANTS[variant][0] + suffix)


def random_model(variant, suffix, **changes):
    """Every tensor is random, norms and biases too, so that none can be swapped or dropped unseen."""
    settings = {"vocab_size": len(TOKENS), "attn_implementation": "eager"} | VARIANTS[variant][1] | changes
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = reference_class(variant, suffix)(reference_class(variant, "Config")(**settings))
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def their_outputs(reference, batch=BATCH, **options):
    inputs = padded_inputs(batch, pad_id=reference.config.pad_token_id)
    is_token = inputs["attention_mask"].bool()
    if "token_type_ids" not in inspect.signature(reference.forward).parameters:
        del inputs["token_type_ids"]
    kind = type(reference).__name__
    if kind.endswith("MultipleChoice"):
        return reference(**{name: tensor[None] for name, tensor in inputs.items()}).logits.T
    output = reference(**inputs, **options)
    if options:
        return output
    if kind.endswith("Answering"):
        return torch.stack([output.start_logits, output.end_logits], dim=-1)[is_token]
    return output.logits if kind.endswith("SequenceClassification") else output.logits[is_token]


def our_outputs(model, batch=BATCH):
    if model.head is None:
        return model.network.word_logits(model.network.bert.encode(batch), len(TOKENS))
    network = model.head.network.eval()
    return network(batch, batch.starts if network.pooled else None)


def pruned_model(variant, suffix, folder):
    """Our model with blocks of every kind: without heads, without units, and with some of each."""
    model = open_ours(save_reference(random_model(variant, suffix), folder))
    bert = model.network.bert
    for sublayer, kept in zip(sublayers_of(bert), cycle([[1, 3], [], [], [0, 5, 6, 40]])):
        sublayer.keep(torch.tensor(kept, dtype=torch.int64))
    record_shapes(bert, model.network, *([model.head.network] if model.head else []))
    return model
