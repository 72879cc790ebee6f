"""The tasks that learn from labelled rows."""
