import pickle
import shutil

import numpy as np

import bertsmith


def test_a_models_files_are_found_after_the_working_directory_changes(tuned, tmp_path, monkeypatch):
    folder = shutil.copytree(tuned("similarity"), tmp_path / "model")
    expected = bertsmith.load(folder, precision="fp32").embed("the owl")
    monkeypatch.chdir(tmp_path)
    model = bertsmith.load("model", precision="fp32")
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_array_equal(model.embed("the owl"), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).embed("the owl"), expected)
