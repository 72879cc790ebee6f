"""Fast arithmetic that knows no model.

Each CPU kernel in `c/` has a module here that calls it, with its reference in plain PyTorch. The reference runs
where the kernels are not built, and the tests hold the kernel to it.
"""
