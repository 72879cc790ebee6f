"""`explain`: a page that follows one input through a model. Start at `run.py`."""
