"""Reading users' data files and data frames, and writing predictions beside their rows.

`opening.py` detects a file's format and returns a `Table` or `Prose`, and `roles.py` finds a table's text and label
columns. `dataset.py` then reads labelled examples, and `texts.py` reads a corpus or the inputs of a model.
"""
