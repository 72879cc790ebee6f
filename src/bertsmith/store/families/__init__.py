"""The families of encoders that bertsmith runs. Each is a file of data, and none has a forward pass of its own."""

from bertsmith.store.families.bert import BERT
from bertsmith.store.families.bert_pytorch import BERT_PYTORCH
from bertsmith.store.families.distilbert import DISTILBERT
from bertsmith.store.families.electra import ELECTRA
from bertsmith.store.families.ernie import ERNIE
from bertsmith.store.families.modernbert import MODERNBERT
from bertsmith.store.families.mpnet import MPNET
from bertsmith.store.families.roberta import CAMEMBERT, ROBERTA, XLM_ROBERTA

FAMILIES = {
    family.model_type: family
    for family in (
        BERT,
        BERT_PYTORCH,
        CAMEMBERT,
        DISTILBERT,
        ELECTRA,
        ERNIE,
        MODERNBERT,
        MPNET,
        ROBERTA,
        XLM_ROBERTA,
    )
}
