"""Parse, call, print. Each command imports its work when it runs, so that `--help` does not wait for torch."""
