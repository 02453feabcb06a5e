"""Making users' text safe to print. A path, a name or a tag may hold characters that a terminal would obey."""

import unicodedata

_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling of some scripts and emoji


def printable(text: str) -> str:
    """`text` with whatever a terminal would act on written out as an escape: controls, line breaks, bidi overrides."""
    if text.isprintable():
        return text
    return "".join(
        ascii(letter)[1:-1]
        if unicodedata.category(letter) in ("Cc", "Cf", "Cs", "Zl", "Zp") and letter not in _JOINERS
        else letter
        for letter in text
    )


def printable_lines(text: str) -> str:
    """As `printable`, but keeping the line feeds of a message that has several lines."""
    return "\n".join(map(printable, text.split("\n")))
