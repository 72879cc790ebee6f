from bertsmith.kernels.fused_ops import word_loss as word_loss
