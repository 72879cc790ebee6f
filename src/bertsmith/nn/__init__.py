"""The network: tensors in, tensors out.

Shapes, here and in the layers above: T tokens in a batch, R rows that a head reads, B texts, L the length of a
text, H the hidden width, A attention heads, D the width of a head, V the vocabulary.
"""
