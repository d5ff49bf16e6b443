"""The pages of the manual, and the code in them."""

import re

from tests import REPOSITORY

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in REPOSITORY.glob("docs/*.md"))]
EXTRAS_PAGE = "docs/extras.md"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text_of(page):
    return (REPOSITORY / page).read_text(encoding="utf-8")


def examples_of(page):
    """Its `python` blocks, each moved down to its own line so that a traceback points there."""
    text = text_of(page)
    return [
        "\n" * text.count("\n", 0, block.start(2)) + block[2]
        for block in FENCED.finditer(text)
        if block[1] == "python"
    ]


def run_examples(page, numpy_as_cupy=False):
    """Run them in order, as a reader would in one session, and return the names that they made."""
    examples, names = examples_of(page), {}
    assert examples, f"{page} has no examples"
    for code in examples:
        if numpy_as_cupy:
            code = code.replace("import cupy\n", "import numpy as cupy\n")
        exec(compile(code, REPOSITORY / page, "exec"), names)
    return names
