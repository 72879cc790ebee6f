from bertsmith.inference.loaded import SAMPLES, optimize_for_inference

__all__ = ["SAMPLES", "optimize_for_inference"]
