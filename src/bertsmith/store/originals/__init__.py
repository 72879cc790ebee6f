"""Reading the checkpoints of the original tools, with neither tool installed and without running code from them."""
