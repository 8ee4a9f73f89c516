"""Renders the self-contained HTML reports. Everything put into a page is escaped."""

import base64
import io

import jinja2
from PIL import Image

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("shardline"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters["percent"] = "{:.1%}".format
_environment.filters["number"] = "{:,.0f}".format
_environment.filters["minute"] = lambda time: time[:16].replace("T", " ")
# Long names often differ only at their end.
_environment.filters["shortened"] = lambda name: f"{name[:12]}…{name[-11:]}" if name[24:] else name


def thumbnail(encoded: bytes, side: int = 128) -> str:
    """Returns a thumbnail of a stored image as a data URI, so that a page needs no other file."""
    with Image.open(io.BytesIO(encoded)) as image:
        image.thumbnail((side, side))
        image.info.clear()  # Pillow would copy a comment or a colour profile.
        small, format = io.BytesIO(), "PNG" if max(image.size) <= 64 else "JPEG"
        image.save(small, format, quality=80)
    return f"data:image/{format.lower()};base64,{base64.b64encode(small.getvalue()).decode()}"


def render(template: str, **values: object) -> bytes:
    """Renders a Jinja template from `templates/`, and returns the page as UTF-8."""
    return _environment.get_template(template).render(values).encode(errors="backslashreplace")
