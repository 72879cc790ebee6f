from bertsmith.runtime.cpu import side_by_side as side_by_side
from bertsmith.runtime.cpu import split_evenly as split_evenly
