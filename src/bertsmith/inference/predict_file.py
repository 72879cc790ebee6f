from bertsmith.inference.predict import embed_rows, predict_rows

__all__ = ["embed_rows", "predict_rows"]
