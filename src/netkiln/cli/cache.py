"""`netkiln cache`."""

from typing import Annotated

from typer import Option

from netkiln.cli.options import Json


def cache(clear: Annotated[bool, Option("--clear", help="Empty the cache.")] = False, as_json: Json = False) -> None:
    """Show or clear the cache.

    It holds compiled C and converted TensorFlow models.

    Example: netkiln cache --clear
    """
    from netkiln import cache as store
    from netkiln.report.terminal import print_json, print_table

    if clear:
        store.clear()
    parts = store.usage()
    if as_json:
        print_json({"cache": parts})
        return
    rows = [(str(p.folder), f"{p.entries:,}", f"{p.bytes / 2**20:,.1f}", f"{p.limit_bytes // 2**20:,}") for p in parts]
    print_table(["Folder", ">Entries", ">MiB", ">Limit, MiB"], rows)
