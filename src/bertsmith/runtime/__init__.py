"""Where the arithmetic runs: devices, precision, threads, ranks and the compiled CPU kernels."""
