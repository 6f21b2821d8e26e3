"""The README and the pages under docs/, as a Markdown parser sees them."""

from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


@cache
def tokens(path):
    blocks = MarkdownIt().enable("table").parse(path.read_text())
    return [token for block in blocks for token in [block, *(block.children or ())]]


def blocks(page, *languages):
    return [t.content for t in tokens(PAGES[page]) if t.type == "fence" and t.info in languages]


def block(page, marker, language="python"):
    """The page's one example that has this text."""
    (found,) = [source for source in blocks(page, language) if marker in source]
    return found


def code_spans(page):
    return [token.content for token in tokens(PAGES[page]) if token.type == "code_inline"]
