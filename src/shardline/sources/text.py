"""Text files as people save them."""

import codecs

from shardline.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def decode(data: bytes, name: str) -> tuple[str, list[str]]:
    """The text, and a note if its encoding had to be guessed."""
    encoding = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), None)
    if encoding is None and data[:200].count(0) > len(data[:200]) / 4:
        encoding = "utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be"
    notes = []
    try:
        try:
            content = data.decode(encoding or "utf-8")
        except UnicodeDecodeError:
            # A file with some valid UTF-8 beyond ASCII is a mixture, which no guess reads right.
            if encoding or not data.decode(errors="ignore").isascii():
                raise
            content = data.decode("cp1252")
            notes.append(f"{name} is not UTF-8, so it was read as Windows-1252. Check the labels.")
    except UnicodeDecodeError as error:
        row = data[: error.start].count(b"\n") + 1
        raise InputError(f"{name}, row {row}: not valid text. Save the file as UTF-8.") from None
    return content.replace("\ufeff", "").rstrip("\x1a"), notes
