"""The command line. Commands import the library when they run, so --help never waits for torch."""

import errno
import io
import logging
import re
import sys
import time
import warnings
from typing import Annotated

import typer

from vqtok.cli import decode, encode, export, importing, info, models, options, stats, train
from vqtok.cli.output import Notices, complain
from vqtok.distributed import is_main_process
from vqtok.errors import UsageError, VqtokError

_RANK_GRACE_SECONDS = 10

app = typer.Typer(
    no_args_is_help=True,
    # The boxed help labels flags "<bool>", as if they took a value, and wraps badly at 80 columns.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (encode, decode, stats, train, export, info, models):
    # Someone who repeats an option of these two expects both values to count.
    kind = options.NoRepeats if module in (stats, export) else None
    app.command(cls=kind, epilog=module.EXAMPLES)(
        getattr(module, module.__name__.rpartition(".")[2])
    )
app.command("import", epilog=importing.EXAMPLES)(importing.import_model)


def _print_version(wanted: bool) -> None:
    if wanted:
        from vqtok import __version__

        print(f"vqtok {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Turn images into grids of integer tokens, and back."""


def main(arguments: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Pillow warns about damage that either does no harm or ends in an error of ours.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    logging.getLogger("vqtok").handlers = [Notices()]
    try:
        app(arguments, prog_name="vqtok")
    except VqtokError as error:
        # Ranks mostly fail together, and the first has said why by the time torchrun ends the rest.
        if not is_main_process():
            time.sleep(_RANK_GRACE_SECONDS)
        complain(error)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        complain("Too many open files. Raise the limit with ulimit -n, or use fewer --workers.")
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        # torch reports a failed allocation as a RuntimeError.
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate", str(error)):
            raise
        complain("Out of memory. Use smaller images, a lower --batch-size or another --device.")
        sys.exit(1)
