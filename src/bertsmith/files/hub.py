"""Downloading a model's files from the Hugging Face hub, with one message for each way that it can fail.

The commit's list of files says which exist. A bare 404 does not, as a mirror also sends it for a passing fault.

`huggingface_hub` is imported inside the functions, so that a local folder never touches the network code.
"""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from bertsmith.errors import InputError

_SET_A_TOKEN = "set HF_TOKEN to a token of an account that may read it"
# By name, because the library's HTTP client is another package from one major release to the next.
_BAD_ADDRESS_ERRORS = ("InvalidURL", "ProxyError", "UnsupportedProtocol")


class NoSuchModel(InputError):
    """The hub answered that it shows us no model of this name."""


class NoAnswer(InputError):
    """The hub did not say whether the file exists."""


def open_snapshot(name: str, revision: str | None = None) -> Path:
    """The cache's folder for a branch, a tag or a commit, by default the newest, with its list of files."""
    from huggingface_hub import HfApi, constants, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    config = _download_config(name, revision)
    snapshot = config.parent
    if listed_files(name, snapshot) is None:
        with suppress(Exception):  # without the list, each file's own request tells what is wrong
            # `snapshot_download` has no time limit, and a firewall may never answer.
            HfApi().model_info(name, revision=revision, timeout=constants.DEFAULT_ETAG_TIMEOUT)
            snapshot_download(name, revision=snapshot.name, allow_patterns=config.name, tqdm_class=Hidden)
    return snapshot


def listed_files(name: str, snapshot: Path) -> set[str] | None:
    """From the cache. None if the hub has never sent the list."""
    from huggingface_hub import errors, get_cached_repo_tree

    with suppress(errors.CachedRepoTreeNotFoundError):
        return {file.path for file in get_cached_repo_tree(name, revision=snapshot.name)}
    return None


def download(name: str, filename: str, snapshot: Path) -> Path | None:
    """Fetches a file into `snapshot`, the cache's folder for one commit. None means that the commit lacks it."""
    from huggingface_hub import errors

    if _is_known_to_lack(name, filename, snapshot):
        return None
    is_unlisted = listed_files(name, snapshot) is None

    def means_absent(error: BaseException) -> bool:
        return is_unlisted and isinstance(error, errors.RemoteEntryNotFoundError)

    return _download(name, filename, snapshot.name, means_absent)


def _download_config(name: str, revision: str | None) -> Path:
    """A sentence-transformers model with its encoder in a subfolder may have only a modules.json at the top."""
    from huggingface_hub import try_to_load_from_cache

    try:
        for filename in ("config.json", "modules.json"):
            if path := _download(name, filename, revision, _is_not_found):
                return path
    except NoAnswer:
        modules = try_to_load_from_cache(name, "modules.json", revision=revision)
        if isinstance(modules, str) and _is_known_to_lack(name, "config.json", Path(modules).parent):
            return Path(modules)
        raise
    if revision:
        raise InputError(f"The hub has no revision {revision!r} of {name} with a config.json. Check both names.")
    raise NoSuchModel(f"There is no folder {name!r}, and no model of that name with a config.json on the hub.")


def _is_known_to_lack(name: str, filename: str, snapshot: Path) -> bool:
    from huggingface_hub import try_to_load_from_cache

    if (listed := listed_files(name, snapshot)) is not None:
        return filename not in listed
    # Its answer is a path, None for a file that it never asked about, or a marker for one that the hub lacked.
    return not isinstance(try_to_load_from_cache(name, filename, revision=snapshot.name), str | None)


def _download(
    name: str, filename: str, commit: str | None, means_absent: Callable[[BaseException], bool]
) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, filename, revision=commit))
    except errors.HFValidationError:
        raise NoSuchModel(f"There is no folder {name!r}.") from None
    except Exception as error:  # the library lets through those of its HTTP client, and of its Rust downloader
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        if means_absent(cause):
            return None
        in_transfer = cause is error and not isinstance(error, errors.LocalEntryNotFoundError)
        raise _explained(cause, name, filename, in_transfer) from None


def _is_not_found(error: BaseException) -> bool:
    from huggingface_hub import errors

    if isinstance(error, errors.RemoteEntryNotFoundError | errors.RevisionNotFoundError):
        return True
    # A mirror sends the status alone, without the hub's error code.
    return type(error) is errors.HfHubHTTPError and error.response.status_code == 404


def _explained(error: BaseException, name: str, filename: str, in_transfer: bool) -> InputError:
    from huggingface_hub import constants, errors

    hub, file, kind = constants.ENDPOINT, f"{filename} of {name}", type(error).__name__
    # The first request cannot tell a model's name from a folder's that was mistyped.
    opening = f"There is no folder {name!r}. " if filename == "config.json" else ""
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{name} is a gated model. Ask for access at {hub}/{name}, and {_SET_A_TOKEN}.")
    if isinstance(error, errors.RepositoryNotFoundError):
        # The hub gives one answer for both, so as not to reveal private names.
        return NoSuchModel(
            f"There is no folder {name!r}, and no public model of that name on the hub. "
            f"If it is private, {_SET_A_TOKEN}."
        )
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status == 429:
            return NoAnswer(
                f"{opening}{hub} is limiting the rate of requests (HTTP 429), and did not send {file}. "
                "Try again in a few minutes, or set HF_TOKEN for a higher limit."
            )
        if status in (401, 403):
            return NoAnswer(
                f"{opening}{hub} refused access to {file} (HTTP {status}). "
                f"Check that no proxy blocks it, and {_SET_A_TOKEN}."
            )
        return NoAnswer(
            f"{opening}{hub} failed to send {file} (HTTP {status}). "
            "Try again later, or set HF_ENDPOINT to a mirror."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return NoAnswer(
            f"{opening}HF_HUB_OFFLINE is set, and {file} is not in the cache. "
            "Unset it for one run, so that the hub can be asked."
        )
    if reason := _disk_failure(error):
        return InputError(
            f"Cannot save {file} in {constants.HF_HUB_CACHE}: {reason}. "
            "Make room there, or set HF_HUB_CACHE to another folder."
        )
    if in_transfer and kind not in _BAD_ADDRESS_ERRORS:
        return InputError(
            f"The download of {file} from {hub} broke off ({kind}). Try again: the finished files are kept."
        )
    return NoAnswer(
        f"{opening}{hub} could not be reached to ask for {file} ({kind}). "
        "Check the network, or set HF_ENDPOINT to a mirror."
    )


def _disk_failure(error: BaseException) -> str | None:
    if isinstance(error, OSError) and (error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return error.strerror
    # The Rust downloader's errors have the system's words, and no number.
    no_space = os.strerror(errno.ENOSPC)
    return no_space if no_space in str(error) else None
