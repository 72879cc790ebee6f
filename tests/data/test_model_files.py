import pickle

from bertsmith.disk.model_files import ModelFiles
from support.samples import write


def test_a_models_files_are_found_from_another_directory_and_after_pickling(tmp_path, monkeypatch):
    write(tmp_path / "model/config.json", '{"hidden_size": 8}')
    monkeypatch.chdir(tmp_path)
    files = ModelFiles.locate("model")
    monkeypatch.chdir(tmp_path.parent)
    copy = pickle.loads(pickle.dumps(files))
    assert copy == files and copy.name == "model"
    assert copy.settings("config.json") == {"hidden_size": 8}
