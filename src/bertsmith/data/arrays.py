"""Writing a `.npy` file row by row."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.lib.format import write_array_header_1_0
from numpy.typing import NDArray

from bertsmith.disk.output_file import OutputFile


def saved_as_they_pass(
    rows: Iterable[NDArray[np.float32]], width: int, path: Path
) -> Iterator[NDArray[np.float32]]:
    """Yields each row after writing it. The file appears once the last row has been yielded."""
    with OutputFile.checked(path, [".npy"]).writing() as file:
        # NumPy pads the header so that the number of rows can grow in place.
        header = {"descr": "<f4", "fortran_order": False}
        count = 0
        write_array_header_1_0(file, header | {"shape": (count, width)})
        for row in rows:
            file.write(row.astype("<f4").tobytes())
            count += 1
            yield row
        file.seek(0)
        write_array_header_1_0(file, header | {"shape": (count, width)})
