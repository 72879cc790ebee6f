"""Fast arithmetic that knows no model.

The CPU kernels are in `c/`. The Python that calls each has its reference in plain PyTorch beside it. The tests
compare the two, and PyTorch's operators run where the kernels are not built.
"""
