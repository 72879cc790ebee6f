"""What a run or an evaluation tells the user: the verdict, and HTML pages that need no network."""
