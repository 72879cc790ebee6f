"""The checkpoints of Google's TensorFlow code, google-research/bert."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources.abc import Traversable
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from bertsmith.checkpoint.families.bert import BERT
from bertsmith.checkpoint.families.family import PRETRAINING
from bertsmith.checkpoint.folder import MASKED_WORD, NEXT_SENTENCE, check_vocabulary_size
from bertsmith.conversion.original import (
    Original,
    architecture_of,
    check_shape,
    expected_shapes,
    warn_of_other_head,
)
from bertsmith.conversion.tensor_bundle import read_index, read_small_file, read_tensors
from bertsmith.errors import InputError
from bertsmith.files.model_files import GOOGLES_CONFIG, ModelFiles, prefixes_in_zip
from bertsmith.notes import counted, note, warn
from bertsmith.text.vocabulary import Vocabulary
from bertsmith.text.vocabulary_files import read_vocabulary

_MAX_TEXT_BYTES = 2**27
# From the names of `transformers` to Google's, in this order.
_RENAMINGS = (
    (r"layer\.(\d+)", r"layer_\1"),
    (r"_embeddings\.weight$", "_embeddings"),
    (r"LayerNorm\.weight$", "LayerNorm.gamma"),
    (r"LayerNorm\.bias$", "LayerNorm.beta"),
    (r"(predictions|seq_relationship)\.bias$", r"\1.output_bias"),
    (r"seq_relationship\.weight$", "seq_relationship.output_weights"),
    (r"\.weight$", ".kernel"),
    (r"\.", "/"),
)
_OPTIMIZER_STATE = re.compile(
    r"(^|/)(adam_[mv]|(Adam|AdamWeightDecayOptimizer|LAMB\w*)(_1)?|accum_grad|Momentum"
    r"|global_step|beta[12]_power|good_steps|bad_steps|(current_)?loss_scale)$"
)
_OPTIONAL_PARTS = ("masked_word.", "next_sentence.", "bert.pooler.")


def read_google_checkpoint(path: Path, vocabulary: Vocabulary | None) -> Original:
    """`path` is the prefix of its files, or a zip file. Without `vocabulary`, the vocab.txt beside it is read."""
    name = str(path)
    with _opened(path) as (folder, prefix):
        entries = read_index(folder, prefix)
        with _text_files(name, folder, with_vocabulary=vocabulary is None) as files:
            stored_config = files.settings(GOOGLES_CONFIG)
            config = architecture_of(BERT, stored_config, name)
            vocabulary = vocabulary or read_vocabulary(files)
        if len(vocabulary.tokens) > config.vocab_size:
            raise InputError(
                f"The vocabulary has {len(vocabulary.tokens):,} tokens, and {name} has only {config.vocab_size:,} "
                "embedding rows. Give --vocab the one that it was trained with."
            )

        shapes = expected_shapes(config, name)
        ours_by_theirs = {_googles_name(ours): ours for ours in shapes}
        absent = tuple(
            part
            for part in _OPTIONAL_PARTS
            if not any(ours.startswith(part) and theirs in entries for theirs, ours in ours_by_theirs.items())
        )
        wanted = {theirs: ours for theirs, ours in ours_by_theirs.items() if not ours.startswith(absent)}
        for theirs, ours in wanted.items():
            expected = shapes[ours][::-1] if _is_transposed(theirs) else shapes[ours]
            check_shape(name, theirs, entries[theirs].shape if theirs in entries else None, expected)
        _say_what_is_skipped(name, [theirs for theirs in entries if theirs not in wanted])

        tensors = {}
        for theirs, tensor in read_tensors(folder, {theirs: entries[theirs] for theirs in wanted}):
            tensors[wanted[theirs]] = (tensor.T if _is_transposed(theirs) else tensor).float().contiguous()

    check_vocabulary_size(name, len(vocabulary.tokens), tensors["bert.embeddings.tokens"], config, is_json=False)
    heads = {head for head in (MASKED_WORD, NEXT_SENTENCE) if f"{head}." not in absent}
    if "bert.pooler." in absent:
        heads.discard(NEXT_SENTENCE)
    return Original(config, vocabulary, tensors, skipped=len(entries) - len(wanted), heads=frozenset(heads))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Traversable, str]]:
    """The checkpoint's folder, on disk or in the zip file, and the prefix of its files."""
    if path.suffix.lower() != ".zip":
        yield path.parent, path.name
        return
    *earlier, latest = map(PurePosixPath, prefixes_in_zip(path))
    if earlier:
        warn(f"{path} holds {len(earlier) + 1} checkpoints. Converting the last, {latest}.")
    with zipfile.ZipFile(path) as archive:
        methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if any(member.flag_bits & 1 or member.compress_type not in methods for member in archive.infolist()):
            raise InputError(f"{path} is encrypted, or compressed in an unusual way. Unpack it first.")
        yield zipfile.Path(archive, str(latest).removesuffix(latest.name)), latest.name


@contextmanager
def _text_files(name: str, folder: Traversable, with_vocabulary: bool) -> Iterator[ModelFiles]:
    """The config and the vocabulary, where the usual readers can open them."""
    filenames = [GOOGLES_CONFIG]
    if with_vocabulary:
        if not (folder / "vocab.txt").is_file():
            raise InputError(f"There is no vocab.txt beside {name}. Give --vocab the one that it was trained with.")
        filenames.append("vocab.txt")
        if (folder / "tokenizer_config.json").is_file():
            filenames.append("tokenizer_config.json")
    with TemporaryDirectory() as copies:
        for filename in filenames:
            Path(copies, filename).write_bytes(read_small_file(folder / filename, _MAX_TEXT_BYTES))
        try:
            yield ModelFiles(str(folder / "vocab.txt"), Path(copies))
        except InputError as error:
            raise InputError(str(error).replace(copies, str(folder).rstrip("/"))) from None


def _googles_name(ours: str) -> str:
    name = BERT.naming(PRETRAINING).stored_name(ours)
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    return name


def _is_transposed(googles_name: str) -> bool:
    """A dense layer of TensorFlow stores [inputs, outputs]."""
    return googles_name.endswith("/kernel")


def _say_what_is_skipped(name: str, skipped: list[str]) -> None:
    others = [tensor for tensor in skipped if not _OPTIMIZER_STATE.search(tensor)]
    if in_encoder := [tensor for tensor in others if tensor.startswith("bert/")]:
        raise InputError(
            f"{name} has the tensor {in_encoder[0][:80]!r}, which the BERT of its {GOOGLES_CONFIG} lacks. "
            "Either that config is another model's, or this is another network."
        )
    if optimizer_tensors := len(skipped) - len(others):
        note(f"Skipped the optimizer's state, {counted(optimizer_tensors, 'tensor')}.")
    warn_of_other_head(name, others)
