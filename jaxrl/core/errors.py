"""The errors that users are meant to read."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence


class InputError(ValueError):
    """Something that the user handed in cannot work. The message is one line, with the remedy."""


class RunError(RuntimeError):
    """A run cannot go on, as on a full disk. The message is one line, with the remedy."""


class EnvError(RunError):
    """A Python environment has raised, or its process has died. `__cause__` has the traceback."""


def missing_extra(what: str, extra: str) -> InputError:
    """Builds the error for an optional package that is not there."""
    return InputError(f"{what} needs the extra {extra}: in jaxrl's clone, pip install '.[{extra}]'")


def unknown_name(
    kind: str, name: object, known: Iterable[str], *, usual: Sequence[str] = ()
) -> InputError:
    """Builds the error for a misspelt name, with the nearest, or else the `usual` ones or all."""
    by_lowercase = {option.lower(): option for option in known}
    wanted = str(name).lower()
    nearest = difflib.get_close_matches(wanted, by_lowercase, n=3, cutoff=0.6)
    if nearest:
        remedy = f"did you mean {' or '.join(by_lowercase[option] for option in nearest)}?"
    elif usual:
        remedy = f"the usual ones are {', '.join(usual)}"
    else:
        remedy = f"choose from {', '.join(sorted(by_lowercase.values()))}"
    return InputError(f"unknown {kind} {name!r}; {remedy}")


def refuse_unknown(kind: str, names: Iterable[str], known: Iterable[str]) -> None:
    """Raises `InputError` for the first of `names` that is not `known`."""
    known = list(known)
    for name in names:
        if name not in known:
            raise unknown_name(kind, name, known)


@contextlib.contextmanager
def blaming_the_environment() -> Iterator[None]:
    """Turns whatever the user's code raises into an `EnvError`, which keeps it as its cause."""
    try:
        yield
    except (InputError, EnvError):
        raise
    except (Exception, SystemExit) as error:
        raise EnvError(f"the environment failed: {type(error).__name__}: {error}") from error
