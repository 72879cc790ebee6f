"""The families of encoders that bertsmith runs. Each is a file of data, and none has a forward pass of its own."""

from bertsmith.checkpoint.families.bert import BERT
from bertsmith.checkpoint.families.bert_pytorch import BERT_PYTORCH
from bertsmith.checkpoint.families.distilbert import DISTILBERT
from bertsmith.checkpoint.families.electra import ELECTRA
from bertsmith.checkpoint.families.ernie import ERNIE
from bertsmith.checkpoint.families.modernbert import MODERNBERT
from bertsmith.checkpoint.families.mpnet import MPNET
from bertsmith.checkpoint.families.roberta import CAMEMBERT, ROBERTA, XLM_ROBERTA

_ALL = (BERT, BERT_PYTORCH, CAMEMBERT, DISTILBERT, ELECTRA, ERNIE, MODERNBERT, MPNET, ROBERTA, XLM_ROBERTA)
FAMILIES = {family.model_type: family for family in _ALL}
