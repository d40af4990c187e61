"""Keeps credentials out of logs, manifests and messages."""

import os
import re
from collections.abc import Callable, Mapping

_SECRET_NAME = re.compile(
    r"TOKEN(?!IZ)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|_(PAT|AUTH)$"
    r"|(API|ACCESS|PRIVATE|DEPLOY|LICEN[CS]E|SIGNING|SSH)_?KEY",
    re.IGNORECASE,
)
# Up to the last `@`, since a password may hold one. ssh's bare user name is part of the address.
_URL_CREDENTIALS = r"(?<=://)(?!(?<=ssh://)[\w.-]{1,64}@)[^/\s]{1,4096}(?=@)"
# Shorter values ("1", "true") are switches, and hiding them would shred the log.
_SHORTEST_SECRET = 6
HIDDEN = "***"


def redactor(variables: Mapping[str, str] = {}) -> Callable[[str], str]:
    """A function that hides URL credentials and the values of secret variables, ours and the given ones."""
    values = {
        line
        for name, value in (*os.environ.items(), *variables.items())
        if _SECRET_NAME.search(name)
        for line in value.splitlines()
        if len(line) >= _SHORTEST_SECRET
    }
    pattern = re.compile("|".join([*map(re.escape, sorted(values, key=len, reverse=True)), _URL_CREDENTIALS]))
    return lambda text: pattern.sub(HIDDEN, text)


def redact(text: str) -> str:
    return redactor()(text)


def redact_variables(variables: Mapping[str, str]) -> dict[str, str]:
    hide = redactor(variables)
    return {name: HIDDEN if _SECRET_NAME.search(name) else hide(value) for name, value in variables.items()}
