"""Renders the self-contained HTML reports. Everything put into a page is escaped."""

import jinja2

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("shardline"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters["percent"] = "{:.1%}".format
_environment.filters["number"] = "{:,.0f}".format


def render(template: str, **values: object) -> bytes:
    return _environment.get_template(template).render(values).encode()
