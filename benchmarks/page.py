"""Reads and replaces the regions of a page that benchmarks write.

A region lies between the lines `<!-- benchmark NAME -->` and `<!-- end -->`. Saved outputs are marked the same way.
"""

import re
from collections.abc import Mapping

_REGION = re.compile(r"^<!-- benchmark (\S+) -->\n((?:(?!<!-- ).*\n)*)<!-- end -->$", re.MULTILINE)


def regions(text: str) -> dict[str, str]:
    """The text of each region, by its name."""
    found = {name: body.strip() for name, body in _REGION.findall(text)}
    if len(found) != text.count("<!-- benchmark "):
        raise ValueError("a region has no end, or two have the same name")
    return found


def marked(name: str, body: str) -> str:
    return f"<!-- benchmark {name} -->\n\n{body}\n\n<!-- end -->"


def with_regions(text: str, new: Mapping[str, str]) -> str:
    if unknown := new.keys() - regions(text).keys():
        raise ValueError(f"the page has no region for {', '.join(sorted(unknown))}")
    return _REGION.sub(lambda old: marked(old[1], new[old[1]]) if old[1] in new else old[0], text)


def rows(region: str) -> list[list[str]]:
    """The cells of the region's table, starting with its header."""
    lines = (line for line in region.splitlines() if line.startswith("| "))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
