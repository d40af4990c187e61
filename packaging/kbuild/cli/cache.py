"""`kbuild cache`."""

from pathlib import Path

import click

from kbuild import cache, upkeep
from kbuild.cli import options
from kbuild.cli.output import print_json, print_table
from kbuild.settings import load_settings


def _size(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)


@click.group("cache", invoke_without_command=True)
@options.json_option
@click.pass_context
def command(context: click.Context, as_json: bool) -> None:
    """Show and prune what kbuild keeps under KBUILD_CACHE_DIR."""
    if context.invoked_subcommand:
        return
    limit = upkeep.limit(load_settings(Path.cwd()))
    sizes = {section: sum(entry.size for entry in upkeep.entries(section)) for section in upkeep.SECTIONS}
    total = sum(sizes.values())
    if as_json:
        print_json({"path": str(cache.cache_root()), "limit": limit, "size": total, "sections": sizes})
        return
    rows = [[section, _size(size), upkeep.SECTIONS[section]] for section, size in sizes.items()]
    print_table(["section", "size", "holds"], rows)
    click.echo(f"{_size(total)} of {_size(limit)} in {cache.cache_root()}")


@command.command()
@click.option("--max-size", metavar="SIZE", help="Such as 500M or 20G. Default: the cache-size setting.")
def prune(max_size: str | None) -> None:
    """Drop what was used longest ago, until the cache fits its limit."""
    settings = load_settings(Path.cwd(), {"cache-size": max_size} if max_size else {})
    click.echo(f"Freed {_size(upkeep.prune(settings, spare_recent=False))}.")


@command.command()
@click.argument("sections", nargs=-1, required=True, type=click.Choice([*upkeep.SECTIONS, "all"]))
def clear(sections: tuple[str, ...]) -> None:
    """Empty these sections. `objects` takes the precompiled headers with it."""
    chosen = {*sections, *["headers"] * ("objects" in sections)}
    click.echo(f"Freed {_size(upkeep.clear(name for name in upkeep.SECTIONS if chosen & {name, 'all'}))}.")
