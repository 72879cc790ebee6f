"""`convert` and `export`: other tools' checkpoints in, and ONNX out."""
