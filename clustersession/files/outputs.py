"""Brings what a job made back to the folder that it was run from."""

import os

from clustersession.files.places import Place, copy, here


def is_outside(path: str) -> bool:
    return os.path.isabs(path) or path.startswith(("~", "../"))


def home_of(folder: str, above: str) -> Place:
    """Where a node's folder `above` is here: at the same path if we may write there."""
    place = here(folder) / above
    return place if os.access(os.path.expanduser(place.root), os.W_OK) else here(folder)


async def fetch_output(
    output: str, source: Place, stamp: str | None, folder: str, fetched: dict[str, int]
) -> bool:
    """Returns whether the source has made it since the `stamp` file was.

    `fetched` has the age of what other hosts gave, so that the newest of each file stays.
    """
    above, name = os.path.split(os.path.normpath(output)) if is_outside(output) else (".", output)
    made = await (source / above).survey(name, newer_than=stamp)
    newer = [
        entry
        for entry in made
        if entry.kind != "link" and entry.changed > fetched.get(f"{above}/{entry.path}", -1)
    ]
    await copy(source / above, home_of(folder, above), newer)
    fetched.update({f"{above}/{entry.path}": entry.changed for entry in newer})
    return bool(made)
