"""The record, bertsmith.json: what a folder holds and how it was trained, beyond what config.json says."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, get_origin

from bertsmith import __version__
from bertsmith.checkpoint.migrate import FORMAT_VERSION, migrate_record
from bertsmith.errors import InputError
from bertsmith.files.atomic import write_json
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import RECORD_FILE, hash_values
from bertsmith.task_table import PRETRAINING_TASK

MODEL, VOCABULARY, EXPORT = "model", "vocabulary", "model in ONNX"


@dataclass(frozen=True)
class Record:
    kind: str  # MODEL, VOCABULARY or EXPORT
    finished: bool = True
    task: str = ""
    trained_heads: list[str] = field(default_factory=list)
    trained_positions: int = 0
    continued_positions: bool = False  # the untrained position embeddings are ready to be fine-tuned
    sinusoidal: bool = False
    sentence_order: bool = False  # what the next-sentence head learned last
    options: dict[str, Any] = field(default_factory=dict)  # as they were given
    hashes: dict[str, Any] = field(default_factory=dict)  # of the data, the vocabulary and the starting weights
    settings: dict[str, Any] = field(default_factory=dict)  # as they were derived
    run: dict[str, Any] = field(default_factory=dict)  # the result so far
    base_model: dict[str, str] = field(default_factory=dict)  # the starting model, or the teacher

    @property
    def command(self) -> str:
        """The command that made this model."""
        if "converted_from" in self.settings:
            return "convert"
        if self.task == PRETRAINING_TASK:
            return "pretrain"
        return "distill" if "teacher" in self.hashes else "finetune"

    @property
    def run_id(self) -> str:
        """The key under which the cache stores this model's training rows."""
        return hash_values(self.options, self.hashes)

    @property
    def lineage(self) -> dict[str, str]:
        """The hash of the training data by run id, for this run and each earlier run that it continued from."""
        return dict(self.settings.get("lineage", {})) | {self.run_id: str(self.hashes.get("rows"))}

    @property
    def tokens_from_scratch(self) -> int | None:
        """How many tokens the model has trained on, if this run pre-trained it from scratch."""
        tokens = self.run.get("tokens")
        is_new = self.command == "pretrain" and not self.hashes.get("model")
        return tokens if is_new and isinstance(tokens, int) and tokens > 0 else None


def base_model(files: ModelFiles | None) -> dict[str, str]:
    """Returns the record's `base_model`. A folder's path is left out, as it may reveal who trained the model."""
    if files is None:
        return {}
    if files.hub_commit:
        return {"name": files.name, "revision": files.hub_commit}
    return {"name": files.folder.resolve().name}


def read_record(files: ModelFiles) -> Record | None:
    if not files.find(RECORD_FILE):
        return None
    stored = files.settings(RECORD_FILE)
    version = stored.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{files.name} was written by a newer bertsmith, in format {version}. Upgrade bertsmith.")
    damaged = f"{files.folder / RECORD_FILE} is damaged"
    try:
        stored = migrate_record(stored)
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{damaged}. Restore it.") from None
    for entry in fields(Record):
        if not isinstance(stored.get(entry.name), get_origin(entry.type) or entry.type):  # type: ignore[arg-type]
            raise InputError(f"{damaged}: its {entry.name} is missing or invalid. Restore it.")
    return Record(**{entry.name: stored[entry.name] for entry in fields(Record)})


def write_record(folder: Path, record: Record) -> None:
    write_json(folder / RECORD_FILE, {"format_version": FORMAT_VERSION, "bertsmith": __version__} | asdict(record))
