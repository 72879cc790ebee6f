"""The network: tensors in, tensors out. Read `bert.py` and then `attention.py`, which hold the paper's model.

The letters in shapes, here and in the packages that use this one:

    B  texts in a batch (a sentence pair is one text)      H  hidden size
    L  length of a padded text                             A  attention heads
    T  tokens in a batch, over all of its texts            D  size of an attention head, H / A
    R  tokens whose final vectors are needed, R <= T       V  vocabulary size

A "row" is a token's index in a batch, from 0 to T - 1. A loss seldom needs every row: masked-word prediction reads
the masked tokens, and a classifier reads each [CLS].
"""
