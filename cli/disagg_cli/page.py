"""This module renders the HTML reports, which share `page.html`."""

from typing import Any

import jinja2


def render_page(template: str, **values: Any) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("disagg_cli", "."), autoescape=True)
    return templates.get_template(template).render(**values)
