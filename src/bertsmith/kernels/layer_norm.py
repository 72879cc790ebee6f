from bertsmith.kernels.fused_ops import LayerNorm as LayerNorm
