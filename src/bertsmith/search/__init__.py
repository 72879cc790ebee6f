"""`search` and `rerank`, and training and evaluating the models for them. Start at `run.py`."""
