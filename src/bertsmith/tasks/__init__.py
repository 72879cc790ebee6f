"""One file a task: how its inputs become examples, and how vectors become its loss or its answer."""
