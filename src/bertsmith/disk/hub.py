"""Downloading one file of a model from the Hugging Face hub, with one message for each way that it can fail.

`huggingface_hub` is imported inside the functions, so that a local folder never touches the network code.
"""

import errno
import os
from contextlib import suppress
from pathlib import Path

from bertsmith.errors import InputError

_SET_A_TOKEN = "set HF_TOKEN to a token of an account that may read it"
# By name, because the library's HTTP client is another package from one major release to the next.
_BAD_ADDRESS_ERRORS = ("InvalidURL", "ProxyError", "UnsupportedProtocol")


class NoSuchModel(InputError):
    """The hub answered that it shows us no model of this name."""


class NoAnswer(InputError):
    """The hub did not say whether the file exists."""


def download_config(name: str, revision: str | None = None) -> Path:
    """The config.json of a branch, a tag or a commit, by default the newest, in the cache's folder for that commit.

    A sentence-transformers model with its encoder in a subfolder may have only a modules.json at the top.
    """
    from huggingface_hub import try_to_load_from_cache

    try:
        if path := _download(name, "config.json", revision) or _download(name, "modules.json", revision):
            return path
    except NoAnswer:
        modules = try_to_load_from_cache(name, "modules.json", revision=revision)
        if isinstance(modules, str) and _is_known_to_lack(name, "config.json", commit=Path(modules).parent.name):
            return Path(modules)
        raise
    if revision:
        raise InputError(f"The hub has no revision {revision!r} of {name} with a config.json. Check both names.")
    raise NoSuchModel(f"There is no folder {name!r}, and no model of that name with a config.json on the hub.")


def download(name: str, filename: str, snapshot: Path) -> Path | None:
    """Fetches a file into `snapshot`, the cache's folder for one commit. None means that the commit lacks it."""
    if _is_known_to_lack(name, filename, commit=snapshot.name):
        return None
    path = _download(name, filename, commit=snapshot.name)
    if path is None:
        _remember_lack(filename, snapshot)
    return path


def _is_known_to_lack(name: str, filename: str, commit: str) -> bool:
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    # `hf download` leaves the commit's list of files in the cache.
    with suppress(errors.CachedRepoTreeNotFoundError):
        return filename not in {file.path for file in get_cached_repo_tree(name, revision=commit)}
    # Its answer is a path, None for a file that it never asked about, or a marker for one that the hub lacked.
    return not isinstance(try_to_load_from_cache(name, filename, revision=commit), str | None)


def _remember_lack(filename: str, snapshot: Path) -> None:
    """Leaves the cache's own marker, which the library writes after the hub's 404 and not after a mirror's."""
    marker = snapshot.parents[1] / ".no_exist" / snapshot.name / filename
    with suppress(OSError):  # a cache that is read-only still serves
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _download(name: str, filename: str, commit: str | None) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, filename, revision=commit))
    except errors.HFValidationError:
        raise NoSuchModel(f"There is no folder {name!r}.") from None
    except Exception as error:  # the library lets through those of its HTTP client, and of its Rust downloader
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        if _says_no_such_file(cause):
            return None
        in_transfer = cause is error and not isinstance(error, errors.LocalEntryNotFoundError)
        raise _explained(cause, name, filename, in_transfer) from None


def _says_no_such_file(error: BaseException) -> bool:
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
