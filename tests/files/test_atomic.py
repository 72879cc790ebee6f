import numpy as np
import pytest

from bertsmith.data.predictions import write_npy_rows
from bertsmith.files.atomic import replacing
from support.samples import write


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = write(tmp_path / "a.txt", "old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text("utf-8")) for file in tmp_path.iterdir()] == [("a.txt", "old")]


@pytest.mark.parametrize("rows", [0, 1, 1234])
def test_streamed_rows_load_as_an_array(tmp_path, rows):
    array = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
    list(write_npy_rows(array, 3, tmp_path / "a.npy"))
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), array, strict=True)
