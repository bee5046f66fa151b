"""The README's own code blocks."""

import re

from tests.support.processes import ROOT


def block_with(words):
    blocks = re.findall(r"^```\w+\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    return next(block for block in blocks if words in block)
