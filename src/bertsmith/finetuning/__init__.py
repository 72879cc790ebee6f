"""`finetune`, `evaluate` and `audit`: from labelled rows to a model for their task. Start at `run.py`."""
