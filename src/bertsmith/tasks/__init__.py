"""A file a task: how texts become windows of tokens, and how outputs become a loss, predictions and metrics.

Start at `predictor.py` and `task.py`, which hold the two base classes.
"""
