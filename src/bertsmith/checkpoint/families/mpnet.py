"""MPNet (Song et al., 2020): RoBERTa with no segments, and a bias of the attention scores by distance."""

from dataclasses import replace

from bertsmith.checkpoint.families.bert import encoder_names, require_value
from bertsmith.checkpoint.families.family import Config
from bertsmith.checkpoint.families.roberta import LM_HEAD, ROBERTA, roberta_fields
from bertsmith.nn.config import Architecture

_BUCKETS = 32  # `transformers` uses this many, whatever the config says
_ATTENTION = "mpnet.encoder.layer.N.attention"
_OWN_NAMES = {
    "bert.blocks.N.query": f"{_ATTENTION}.attn.q",
    "bert.blocks.N.key": f"{_ATTENTION}.attn.k",
    "bert.blocks.N.value": f"{_ATTENTION}.attn.v",
    "bert.blocks.N.attention_output": f"{_ATTENTION}.attn.o",
    "bert.blocks.N.attention_norm": f"{_ATTENTION}.LayerNorm",
    "bert.relative_positions": "mpnet.encoder.relative_attention_bias.weight",
}


def _read_config(config: Config) -> Architecture:
    require_value(config, "relative_attention_num_buckets", _BUCKETS)
    return Architecture(**roberta_fields(config, first_position=2), has_segments=False, relative_buckets=_BUCKETS)


MPNET = replace(
    ROBERTA,
    model_type="mpnet",
    class_prefix="MPNet",
    read_config=_read_config,
    names=encoder_names("mpnet") | _OWN_NAMES | LM_HEAD,
)
