"""Model folders: reading them, writing them, and guarding the one that a run writes to."""
