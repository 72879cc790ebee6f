"""Editing the JSON files of a model folder."""

import json

from support.samples import write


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
