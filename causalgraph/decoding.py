"""From the bytes of a file to its text."""

from charset_normalizer import from_bytes


def encoding_of(raw: bytes, stated: str | None = None) -> str:
    """The stated encoding, or else the one of UTF-8, UTF-16 and Windows-1252 that the bytes fit."""
    if stated:
        try:
            "a".encode(stated)
        except (LookupError, TypeError, ValueError):
            raise UnicodeError(f"{stated!r} is not the name of an encoding") from None
        return stated
    # Tables and graphs are not prose, so the sample that is scored as prose is kept to one byte.
    usual = ["utf_8", "utf_16", "cp1252"]
    best = from_bytes(raw, steps=1, chunk_size=1, threshold=float("inf"), cp_isolation=usual).best()
    if best is None:
        raise UnicodeError("it is not UTF-8, Windows-1252, or UTF-16 with a byte-order mark")
    return best.encoding


def decode(raw: bytes, encoding: str | None = None) -> str:
    """The text, without a byte-order mark; a `UnicodeError` if the bytes are not such text.

    >>> decode("São Paulo".encode("cp1252")), decode("São Paulo".encode("utf-16"))
    ('São Paulo', 'São Paulo')
    """
    return raw.decode(encoding_of(raw, encoding)).removeprefix("\ufeff")
