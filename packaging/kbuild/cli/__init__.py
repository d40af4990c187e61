"""The command line: the only code that prints or exits."""

import errno
import importlib
import os
import signal
import sys
from typing import NoReturn

import click

from kbuild import __version__

# `kbuild.cli.NAME.command` is imported only when it runs, which keeps start-up short.
COMMANDS = {
    "run": "Build, audit, test and benchmark, then print one summary.",
    "plan": "List the targets that the settings select.",
    "build": "Make wheels or conda packages.",
    "install": "Build for the active environment and install there.",
    "test": "Install built artifacts apart from the source and test them.",
    "audit": "Check wheels and conda packages without running them.",
    "doctor": "Check the machine, the environment and the project.",
    "explain": "Name the first real cause in a log, and the fix.",
    "bench": "Time a project's benchmarks on its artifacts.",
    "compare": "Compare two benchmark results.",
    "report": "Render stored benchmark results, with their history.",
    "publish": "Put artifacts on an index, a channel or a release.",
    "ci": "Write and serve continuous-integration workflows.",
    "init": "Write starting settings for a project.",
    "cache": "Show and prune what kbuild keeps.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            from kbuild.errors import did_you_mean

            ctx.fail(f"No such command {cmd_name!r}.{did_you_mean(cmd_name, COMMANDS)}")
        command: click.Command = importlib.import_module(f"kbuild.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="kbuild %(version)s")
def cli() -> None:
    """Build, test, audit, benchmark and publish PyTorch C++/CUDA/HIP extensions."""


def _fail(error: Exception) -> NoReturn:
    from kbuild.cli.output import print_error
    from kbuild.errors import KbuildError, MachineError

    if isinstance(error, OSError):
        fix = (
            " Free some space (see `kbuild cache`), then run it again." if error.errno == errno.ENOSPC else ""
        )
        error = MachineError(f"{error}.{fix}")
    if not isinstance(error, KbuildError) or os.environ.get("KBUILD_TRACEBACK"):
        raise error
    print_error(error)
    sys.exit(error.exit_code)


def main() -> NoReturn:
    # Being asked to end unwinds like Ctrl-C, so that children end and partial files are removed.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(cli.main(prog_name="kbuild", standalone_mode=False))
    except click.Abort:
        click.echo("Interrupted.", err=True)
        sys.exit(130)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except Exception as error:
        _fail(error)
