"""`pretrain` and `vocab`: from raw text to a pre-trained BERT. Start at `run.py`."""
