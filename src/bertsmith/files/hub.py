"""Downloading models from the Hugging Face hub, with one message for each way that it can fail.

A snapshot is the folder of one commit in Hugging Face's cache. The commit's file list says which files exist.
A bare 404 does not, because a mirror also sends it for a temporary fault.

`huggingface_hub` is imported inside the functions, so that a local folder never touches the network code.
"""

import errno
import glob
import os
import re
from contextlib import suppress
from pathlib import Path

from bertsmith.errors import InputError

# Downloaded together at first use, so that a model that has predicted can also embed offline. Weights come on
# demand, and other subfolders, such as onnx/, never.
_SETTINGS = re.compile(r"(\d_\w+/)?((\w*(config|token)\w*|modules|bertsmith)\.json|vocab\.txt)")
_SET_A_TOKEN = "set HF_TOKEN to a token of an account that may read it"


class NoSuchModel(InputError):
    """The hub shows no model of this name."""


def open_snapshot(name: str, revision: str | None) -> Path:
    """Returns the snapshot of a branch, a tag or a commit. If the hub does not answer, it is the cached one."""
    from huggingface_hub import HfApi, constants, errors, snapshot_download

    cached = None
    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        cached = Path(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
    if cached and _is_current(name, cached, revision):
        return cached
    try:
        # `snapshot_download` has no timeout, and a firewall may never answer.
        info = HfApi().model_info(name, revision=revision, timeout=constants.DEFAULT_ETAG_TIMEOUT)
    except Exception as error:  # the library lets through the errors of its HTTP client
        if cached:
            return cached
        raise _lookup_error(error, name, revision) from None
    if cached and _is_current(name, cached, info.sha):
        return cached
    settings = [file.rfilename for file in info.siblings or () if _SETTINGS.fullmatch(file.rfilename)]
    # A sentence-transformers model with its encoder in a subfolder may have only a modules.json at the top.
    if "config.json" not in settings and "modules.json" not in settings:
        raise NoSuchModel(f"There is no folder {name!r}, and no model of that name with a config.json on the hub.")
    try:
        return download(name, revision, settings)
    except InputError:
        if cached and cached.name == info.sha:  # perhaps read-only. A file that it lacks fails when it is needed
            return cached
        raise


def _is_current(name: str, snapshot: Path, commit: str | None) -> bool:
    """Whether the snapshot is of this commit, and has its file list and all its settings."""
    listed = list_snapshot(name, snapshot) if snapshot.name == commit else None
    return listed is not None and all((snapshot / file).is_file() for file in filter(_SETTINGS.fullmatch, listed))


def list_snapshot(name: str, snapshot: Path) -> set[str] | None:
    """Returns the commit's file list from the cache. A copy that `transformers` cached has none."""
    from huggingface_hub import errors, get_cached_repo_tree

    with suppress(errors.CachedRepoTreeNotFoundError):
        return {file.path for file in get_cached_repo_tree(name, revision=snapshot.name)}
    return None


def is_marked_absent(name: str, snapshot: Path, filename: str) -> bool:
    """Whether another program asked the hub for this file, and recorded that it does not exist."""
    from huggingface_hub import try_to_load_from_cache

    # It returns a path, None for a file that was never asked for, or a marker object.
    return not isinstance(try_to_load_from_cache(name, filename, revision=snapshot.name), str | None)


def download(name: str, revision: str | None, filenames: list[str]) -> Path:
    """Downloads the files, and returns their snapshot."""
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(map(glob.escape, filenames))))
    except Exception as error:  # also the errors of the HTTP client and of the Rust downloader
        cached = {file: try_to_load_from_cache(name, file, revision=revision) for file in filenames}
        failed = next((file for file in filenames if not isinstance(cached[file], str)), "a file")
        had_started = not isinstance(error, errors.LocalEntryNotFoundError)
        cause = error if had_started else error.__cause__ or error
        raise InputError(_explain(cause, f"{failed} of {name}", had_started)) from None


def _lookup_error(error: Exception, name: str, revision: str | None) -> InputError:
    """The first request cannot tell a model's name from a mistyped folder, so its messages allow for both."""
    from huggingface_hub import errors

    no_folder = f"There is no folder {name!r}"
    # A mirror sends the status alone, without the hub's error code.
    is_404 = isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404
    if isinstance(error, errors.HFValidationError):
        return NoSuchModel(f"{no_folder}.")
    if is_404 and revision:
        return InputError(f"The hub has no revision {revision!r} of {name}. Check both names.")
    # The hub answers alike for a missing and a private model, so as not to reveal private names.
    if is_404 or type(error) is errors.RepositoryNotFoundError:
        return NoSuchModel(
            f"{no_folder}, and no public model of that name on the hub. If it is private, {_SET_A_TOKEN}."
        )
    return InputError(f"{no_folder}. {_explain(error, name, had_started=False)}")


def _explain(error: BaseException, what: str, had_started: bool) -> str:
    from huggingface_hub import constants, errors

    hub, kind = constants.ENDPOINT, type(error).__name__
    if isinstance(error, errors.GatedRepoError):
        return f"Cannot read {what}, which is a gated model. Ask for access on {hub}, and {_SET_A_TOKEN}."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status == 429:
            return (
                f"{hub} is limiting the rate of requests (HTTP 429), and did not send {what}. "
                "Try again in a few minutes, or set HF_TOKEN for a higher limit."
            )
        if status in (401, 403):
            return f"{hub} refused access to {what} (HTTP {status}). Check the proxy, and {_SET_A_TOKEN}."
        return f"{hub} failed to send {what} (HTTP {status}). Try again later, or set HF_ENDPOINT to a mirror."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"HF_HUB_OFFLINE is set, and {what} is not in the cache. Unset it for one run."
    if reason := _disk_failure(error):
        return (
            f"Cannot save {what} in {constants.HF_HUB_CACHE}: {reason}. "
            "Make room there, or set HF_HUB_CACHE to another folder."
        )
    if had_started:
        return f"The download of {what} from {hub} broke off ({kind}). Try again: the finished files are kept."
    return f"{hub} could not be reached for {what} ({kind}). Check the network, or set HF_ENDPOINT to a mirror."


def _disk_failure(error: BaseException) -> str | None:
    if isinstance(error, OSError) and (error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return error.strerror
    # The Rust downloader's errors have the system's message, and no error number.
    no_space = os.strerror(errno.ENOSPC)
    return no_space if no_space in str(error) else None
