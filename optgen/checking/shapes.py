"""A shape as a user writes it."""

import re


def written_shape(text: str) -> tuple[int, ...] | None:
    """The sizes in `64x32` or `(64, 32)`; None if `text` is no shape."""
    sizes = re.split(r"\s*[x×X*,]\s*", text.strip(" ()[],"))
    if sizes != [""] and not all(size.isdecimal() and int(size) for size in sizes):
        return None
    return tuple(int(size) for size in sizes if size)
