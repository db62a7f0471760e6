"""Errors in the names or types of settings."""

from collections.abc import Iterable
from difflib import SequenceMatcher

# The library raises these for invalid input. Any other exception keeps its traceback.
REPORTED_ERRORS = (ValueError, OSError, FloatingPointError)
_MIN_SIMILARITY = 0.55


class UsageError(ValueError):
    """A malformed command line. `pcaug` exits with status 2, as argparse does."""


def create_unknown_flag_error(name: str, known_names: Iterable[str]) -> UsageError:
    """Return an error for the flag `name` that suggests the most similar of `known_names`."""

    def compute_similarity(other: str) -> float:
        return SequenceMatcher(None, name, other).ratio() + (0.5 if name in other else 0)

    nearest = max(sorted(known_names), key=compute_similarity, default="")
    is_similar = compute_similarity(nearest) > _MIN_SIMILARITY
    hint = f"did you mean --{nearest}?" if is_similar else "--help lists them"
    return UsageError(f"there is no flag --{name}; {hint}")
