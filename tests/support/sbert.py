"""Small random models, saved by sentence-transformers."""

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from support.oracle import random_reference, save_reference

LENGTH = 24


def save_encoder(folder, base=None, mode="mean", include_prompt=True, dense=False, **settings):
    base = base or save_reference(random_reference(transformers.BertModel), folder.with_name("base"))
    first = Transformer(str(base), max_seq_length=LENGTH)
    width = first.get_embedding_dimension()
    modules = [first, Pooling(width, mode, include_prompt)]
    if dense:
        torch.manual_seed(0)
        second = Dense(12, 10, bias=False, activation_function=torch.nn.Identity())
        modules += [Dense(width, 12), Normalize(), second, Normalize()]
    SentenceTransformer(modules=modules, device="cpu", **settings).save(str(folder), create_model_card=False)
    return folder


def save_cross_encoder(folder, **settings):
    network = random_reference(transformers.BertForSequenceClassification, num_labels=1)
    base = save_reference(network, folder.with_name("base"))
    CrossEncoder(str(base), device="cpu", max_length=LENGTH, **settings).save(str(folder), create_model_card=False)
    return folder
