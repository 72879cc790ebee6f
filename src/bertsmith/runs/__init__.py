"""What the training workflows share: choosing settings, starting, resuming, and what the report says."""
