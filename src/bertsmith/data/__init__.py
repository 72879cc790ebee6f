"""Users' files to records, and predictions back to files."""
