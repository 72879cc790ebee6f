from bertsmith.runtime.cpu import run_in_workers as run_in_workers
from bertsmith.runtime.cpu import split_evenly as split_evenly
