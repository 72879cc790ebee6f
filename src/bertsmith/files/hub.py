"""Downloading models from the Hugging Face hub, with one message for each way that it can fail.

A model is downloaded file by file into its snapshot, the folder of one commit in Hugging Face's cache.
The commit's file list says which files exist. Without it, as on some mirrors, only the hub's own error code does:
a bare 404 may be a temporary fault.

`huggingface_hub` is imported inside the functions, so that a local folder never touches the network code.
"""

import errno
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from bertsmith.errors import InputError
from bertsmith.files.paths import CONFIG_FILE, MODULES_FILE
from bertsmith.notes import logger

_SET_A_TOKEN = "set HF_TOKEN to a token of an account that may read it"


class NoSuchModel(InputError):
    """The hub shows no model of this name."""


def download_first_file(name: str, revision: str | None) -> Path:
    """Returns a file in the snapshot of a branch, a tag or a commit. Without the hub, it is the cached one.

    This request cannot tell a model's name from a mistyped folder, so its messages allow for both.
    """
    from huggingface_hub import errors

    no_folder = f"There is no folder {name!r}"
    # A sentence-transformers model with its encoder in a subfolder may have only a modules.json at the top.
    filenames = [CONFIG_FILE, MODULES_FILE]
    with suppress(errors.HFValidationError):
        if is_known_absent(name, revision, CONFIG_FILE):
            filenames.reverse()
    for filename in filenames:
        try:
            return download_file(name, revision, filename)
        except errors.HFValidationError:
            raise NoSuchModel(f"{no_folder}.") from None
        except Exception as error:
            # The hub answers alike for a missing and a private model, so as not to reveal private names.
            if type(error) is errors.RepositoryNotFoundError:
                raise NoSuchModel(
                    f"{no_folder}, and no public model of that name on the hub. If it is private, {_SET_A_TOKEN}."
                ) from None
            if http_status(error) != 404:
                raise InputError(f"{no_folder}. {explain(error, f'{filename} of {name}')}") from None
    if revision:
        raise InputError(f"The hub has no revision {revision!r} of {name} with a config.json. Check both names.")
    raise NoSuchModel(f"{no_folder}, and no model of that name with a config.json on the hub.")


def download_file(name: str, revision: str | None, filename: str) -> Path:
    from huggingface_hub import hf_hub_download

    # The library's own bar shows only in a terminal.
    bar = _hidden_progress_bar() if logger.level > logging.INFO else None
    return Path(hf_hub_download(name, filename, revision=revision, tqdm_class=bar))


def _hidden_progress_bar() -> Any:
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    return Hidden


def cache_file_list(name: str, commit: str, cached_file: str) -> bool:
    """Returns False if the list is needed and the hub cannot be reached. A mirror may answer, and have no list."""
    from huggingface_hub import HfApi, constants, snapshot_download

    if file_list(name, commit) is not None:
        return True
    try:
        # `snapshot_download` has no timeout, and a firewall may never answer.
        HfApi().model_info(name, timeout=constants.DEFAULT_ETAG_TIMEOUT)
        snapshot_download(name, revision=commit, allow_patterns=cached_file, tqdm_class=_hidden_progress_bar())
    except Exception as error:
        return "Connect" not in type(error).__name__  # by name, as the library's HTTP client varies by release
    return True


def file_list(name: str, revision: str | None) -> list[str] | None:
    """Returns the commit's file list if it is in the cache."""
    from huggingface_hub import errors, get_cached_repo_tree

    with suppress(errors.CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(name, revision=revision)]
    return None


def is_known_absent(name: str, revision: str | None, filename: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    if (listed := file_list(name, revision)) is not None:
        return filename not in listed
    # It returns a path, None for a file that was never asked for, or a marker for one that the hub lacked.
    return not isinstance(try_to_load_from_cache(name, filename, revision=revision), str | None)


def http_status(error: BaseException) -> int | None:
    from huggingface_hub import errors

    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    return cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None


def explain(error: Exception, file: str) -> str:
    """Returns the cause of a failed download, and the remedy."""
    from huggingface_hub import constants, errors

    hub, status = constants.ENDPOINT, http_status(error)
    had_started = not isinstance(error, errors.LocalEntryNotFoundError)
    cause = error if had_started else error.__cause__ or error
    kind = type(cause).__name__
    if isinstance(cause, errors.GatedRepoError):
        return f"Cannot read {file}, which is a gated model. Ask for access on {hub}, and {_SET_A_TOKEN}."
    if status == 429:
        return (
            f"{hub} is limiting the rate of requests (HTTP 429), and did not send {file}. "
            "Try again in a few minutes, or set HF_TOKEN for a higher limit."
        )
    if status in (401, 403):
        return f"{hub} refused access to {file} (HTTP {status}). Check the proxy, and {_SET_A_TOKEN}."
    if status:
        return f"{hub} failed to send {file} (HTTP {status}). Try again later, or set HF_ENDPOINT to a mirror."
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return f"HF_HUB_OFFLINE is set, and {file} is not in the cache. Unset it for one run."
    if reason := _disk_failure(cause):
        return (
            f"Cannot save {file} in {constants.HF_HUB_CACHE}: {reason}. "
            "Make room there, or set HF_HUB_CACHE to another folder."
        )
    # By name, because the library's HTTP client changes between its major releases.
    if had_started and kind not in ("InvalidURL", "ProxyError", "UnsupportedProtocol"):
        return f"The download of {file} from {hub} broke off ({kind}). Try again: the finished files are kept."
    return f"{hub} could not be reached for {file} ({kind}). Check the network, or set HF_ENDPOINT to a mirror."


def _disk_failure(error: BaseException) -> str | None:
    if isinstance(error, OSError) and (error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return error.strerror
    # The Rust downloader's errors have the system's message, and no error number.
    no_space = os.strerror(errno.ENOSPC)
    return no_space if no_space in str(error) else None
