"""How each file format is recognised and read."""
