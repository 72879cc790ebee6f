"""The checkpoints of the package BERT-pytorch: its whole `BERT` module, pickled after each epoch."""

import re
from pathlib import Path
from typing import Any

from bertsmith.errors import InputError
from bertsmith.store.families.bert_pytorch import BERT_PYTORCH
from bertsmith.store.families.family import Naming
from bertsmith.store.originals.original import (
    Original,
    architecture_of,
    check_shape,
    expected_shapes,
    warn_of_other_head,
)
from bertsmith.store.originals.torch_file import SavedModule, open_saved_module
from bertsmith.text.vocabulary import Vocabulary

_TOKENS, _POSITIONS, _SEGMENTS = "embedding.token.weight", "embedding.position.pe", "embedding.segment.weight"
_BLOCK = "transformer_blocks.N"
_NAMING = Naming(
    {
        "bert.embeddings.tokens": _TOKENS,
        "bert.embeddings.positions": _POSITIONS,
        "bert.embeddings.segments": _SEGMENTS,
        "bert.blocks.N.attention_norm.weight": f"{_BLOCK}.input_sublayer.norm.a_2",
        "bert.blocks.N.attention_norm.bias": f"{_BLOCK}.input_sublayer.norm.b_2",
        "bert.blocks.N.query": f"{_BLOCK}.attention.linear_layers.0",
        "bert.blocks.N.key": f"{_BLOCK}.attention.linear_layers.1",
        "bert.blocks.N.value": f"{_BLOCK}.attention.linear_layers.2",
        "bert.blocks.N.attention_output": f"{_BLOCK}.attention.output_linear",
        "bert.blocks.N.output_norm.weight": f"{_BLOCK}.output_sublayer.norm.a_2",
        "bert.blocks.N.output_norm.bias": f"{_BLOCK}.output_sublayer.norm.b_2",
        "bert.blocks.N.expand": f"{_BLOCK}.feed_forward.w_1",
        "bert.blocks.N.contract": f"{_BLOCK}.feed_forward.w_2",
    }
)


def read_bert_pytorch_checkpoint(path: Path, vocabulary: Vocabulary | None) -> Original:
    if vocabulary is None:
        raise InputError(f"{path} holds no vocabulary. Give --vocab the file that `bert-vocab` wrote for it.")
    name = str(path)
    with open_saved_module(path) as saved:
        # `BERTLM` and `DataParallel` hold the network under a name of their own.
        prefix = next((key.removesuffix(_TOKENS) for key in saved.tensors if key.endswith(_TOKENS)), None)
        if prefix is None:
            raise InputError(
                f"{path} does not hold BERT-pytorch's whole network. A state dict alone does not say how many "
                "attention heads there are: load it into its `BERT`, and save that with `torch.save(bert, path)`."
            )
        config = architecture_of(BERT_PYTORCH, _config(saved, prefix), name)
        if len(vocabulary.tokens) != config.vocab_size:
            raise InputError(
                f"The vocabulary has {len(vocabulary.tokens):,} tokens, and {path} was trained with "
                f"{config.vocab_size:,}. Give --vocab the file that its `bert` command got as -v."
            )

        tensors, taken = {}, set()
        for ours, shape in expected_shapes(config, name).items():
            if not ours.startswith(("bert.embeddings.", "bert.blocks.")):
                continue
            theirs = _NAMING.stored_name(ours)
            stored = saved.tensors.get(prefix + theirs)
            stored_shape = {_POSITIONS: (1, *shape), _SEGMENTS: (3, config.hidden_size)}.get(theirs, shape)
            check_shape(name, theirs, stored.shape if stored else None, stored_shape)
            tensor = saved.read(prefix + theirs)
            # Its segments are 1 and 2, and row 0 is for padding.
            tensors[ours] = tensor[1:].clone() if theirs == _SEGMENTS else tensor.reshape(shape)
            taken.add(prefix + theirs)

    others = sorted(saved.tensors.keys() - taken)
    if in_encoder := [key for key in others if key.startswith(prefix)]:
        raise InputError(f"{path} has the tensor {in_encoder[0]!r}, so it is not BERT-pytorch's own network.")
    warn_of_other_head(name, others)
    return Original(config, vocabulary, tensors, skipped=len(others), sinusoidal=True)


def _config(saved: SavedModule, prefix: str) -> dict[str, Any]:
    first_block = f"{prefix}transformer_blocks.0."
    block = re.compile(rf"{re.escape(prefix)}transformer_blocks\.\d+\.")
    try:
        vocab_size, hidden_size = saved.tensors[prefix + _TOKENS].shape
        config = {
            "vocab_size": vocab_size,
            "hidden_size": hidden_size,
            "num_hidden_layers": sum(bool(block.fullmatch(key)) for key in saved.attributes),
            "num_attention_heads": saved.attributes[f"{first_block}attention."]["h"],
            "intermediate_size": saved.tensors[f"{first_block}feed_forward.w_1.weight"].shape[0],
            "max_position_embeddings": saved.tensors[prefix + _POSITIONS].shape[1],
            "layer_norm_eps": saved.attributes[f"{first_block}input_sublayer.norm."]["eps"],
            "hidden_dropout_prob": saved.attributes[f"{first_block}dropout."]["p"],
            "attention_probs_dropout_prob": saved.attributes[f"{first_block}attention.dropout."]["p"],
        }
    except KeyError as missing:
        raise InputError(f"The network lacks {missing}, so it is not that of BERT-pytorch 0.0.1a4.") from None
    if not all(isinstance(value, int | float) for value in config.values()):
        raise TypeError("a setting is no number")
    return config
