"""`distill`: from a fine-tuned teacher to a faster student. Start at `run.py`."""
