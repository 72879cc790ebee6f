from bertsmith.kernels.fused_ops import Linear as Linear
