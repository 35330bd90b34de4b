"""Names that come from other users, made fit to show."""

import functools
import pwd


@functools.cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def printable(text: str) -> str:
    """Keeps escape sequences and line breaks away from the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
