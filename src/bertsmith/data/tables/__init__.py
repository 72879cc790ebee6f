"""Any table: its header, its cells, and what its columns hold."""
