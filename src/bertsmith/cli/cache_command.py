"""`cache`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from bertsmith.cli import options as opt
from bertsmith.cli.printing import print_json
from bertsmith.notes import counted

if TYPE_CHECKING:
    from bertsmith.disk.cache import Stored

_LOST = (
    "What was known of the training rows of {} is lost, and cannot be built again. The models still work, but "
    "`evaluate` can no longer leave those rows out, or compare with the lexical baseline."
)


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete every entry that no command is using.")] = False,
    json: opt.Json = False,
) -> None:
    """Show what the cache holds, or clear it.

    Example: bertsmith cache --clear
    """
    from bertsmith.disk.cache import cache_folder, cache_limit, clear_cache, stored_entries, tidy

    removed = clear_cache() if clear else []
    tidy()
    entries = stored_entries()
    names = sorted({entry.kind for entry in entries})
    kinds = {kind: _totals([entry for entry in entries if entry.kind == kind]) for kind in names}
    # The entries of one model share their key, which ends their names.
    lost = len({entry.folder.name.rpartition("-")[2] for entry in removed if not entry.rebuildable})
    if json:
        summary = {"folder": str(cache_folder()), "limit": cache_limit(), **_totals(entries), "kinds": kinds}
        print_json(summary | {"removed": _totals(removed) | {"lost": lost}} if clear else summary)
        return
    if clear:
        print(f"Removed {_in_words(_totals(removed))}.{' The rest is in use.' if entries else ''}")
    if lost:
        print(_LOST.format(counted(lost, "model")))
    print(f"{cache_folder()} holds {_in_words(_totals(entries))}. Its limit is {cache_limit() / 1e9:g} GB.")
    for kind, totals in kinds.items():
        print(f"  {kind:<11} {_in_words(totals)}")


def _totals(entries: list["Stored"]) -> dict[str, int]:
    return {"entries": len(entries), "bytes": sum(entry.size for entry in entries)}


def _in_words(totals: dict[str, int]) -> str:
    return (
        f"{totals['bytes'] / 1e6:,.1f} MB in {totals['entries']:,} entr{'y' if totals['entries'] == 1 else 'ies'}"
    )
