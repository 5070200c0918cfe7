"""What `nexamux` and `nexamuxd` do alike: start up, and fail in one sentence."""

import io
import os
import sys
from contextlib import suppress
from typing import NoReturn

from cyclopts import App, CycloptsError

from nexamux.cli.terminal import printable
from nexamux.errors import NexaMuxError


def launch(app: App) -> None:
    # The kernels have the cores. NumPy reads this when it is imported, which no command has done yet.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(print_error=False, exit_on_error=False)
    except CycloptsError as error:
        _fail(app, " ".join(str(error).splitlines()), 2)
    except BrokenPipeError:
        # As in `nexamux chat MODEL PROMPT | head -1`. Closing now keeps Python from trying again at exit.
        with suppress(BrokenPipeError):
            sys.stdout.close()
    except NexaMuxError as error:
        _fail(app, str(error), 1)
    except OSError as error:
        _fail(app, f"{error.filename}: {error.strerror}." if error.filename else f"{error}.", 1)


def _fail(app: App, message: str, exit_code: int) -> NoReturn:
    print(f"{app.name[0]}: {printable(message)}", file=sys.stderr)
    sys.exit(exit_code)
