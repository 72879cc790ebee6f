"""What the training commands share: the loop, the run's folder, and the steps of a task's run."""
