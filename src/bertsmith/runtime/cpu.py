from bertsmith.runtime.hardware import run_in_workers as run_in_workers
from bertsmith.runtime.hardware import split_evenly as split_evenly
