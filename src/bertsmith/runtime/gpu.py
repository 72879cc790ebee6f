from bertsmith.runtime.hardware import Download as Download
from bertsmith.runtime.hardware import to_device as to_device
