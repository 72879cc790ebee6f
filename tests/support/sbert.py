"""Small random models saved by sentence-transformers, and edits to the JSON files of a model folder."""

import json

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from support.oracle import random_reference, save_reference
from support.samples import write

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


def edit_json(path, removed=(), **changes):
    content = json.loads(path.read_text("utf-8")) | changes
    write(path, json.dumps({key: content[key] for key in content if key not in removed}))


def declare_pooling(folder, mode, width, max_length, normalize=False):
    """Adds the files of a sentence encoder, as early releases of sentence-transformers wrote them."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if normalize else {})
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths.items())
    ]
    modes = {f"pooling_mode_{name}": name.startswith(mode) for name in ("mean_tokens", "cls_token", "max_tokens")}
    write(folder / "modules.json", json.dumps(modules))
    write(folder / "1_Pooling/config.json", json.dumps({"word_embedding_dimension": width} | modes))
    write(folder / "sentence_bert_config.json", json.dumps({"max_seq_length": max_length, "do_lower_case": False}))
    write(folder / "config_sentence_transformers.json", json.dumps({"similarity_fn_name": "cosine"}))
