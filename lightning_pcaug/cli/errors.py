"""Reports a user's mistake in one line."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_pcaug.config.errors import REPORTED_ERRORS, UsageError


@contextmanager
def report_errors(command: str) -> Iterator[None]:
    """Exit with the message of a reported error: status 2 for a `UsageError`, otherwise 1."""
    try:
        yield
    except UsageError as error:
        print(f"pcaug {command}: error: {error}", file=sys.stderr)
        raise SystemExit(2) from error
    except REPORTED_ERRORS as error:
        if os.environ.get("PCAUG_TRACEBACK") == "1":
            raise
        # The user's own code can raise these too, and then the location matters.
        hint = "" if isinstance(error, OSError) else " (PCAUG_TRACEBACK=1 shows the traceback)"
        raise SystemExit(f"pcaug {command}: error: {error}{hint}") from error
