"""The manual's pages, and the examples in them."""

import re

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def example(words):
    """The one Python example that holds these words."""
    blocks = [block for page in PAGES for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
    [found] = [block for block in blocks if words in block]
    return found
