"""Reading users' files and data frames, and writing predictions beside their rows.

A reading is sure, or it is a `Question`. `opening.py` tells a file's format, and `heading.py` undoes what
spreadsheets do to a table. `roles.py` then finds its texts and labels, and `label_cells.py` what those labels mean.
`dataset.py` returns labelled examples, and `texts.py` the texts of a corpus or the inputs of a model.
"""
