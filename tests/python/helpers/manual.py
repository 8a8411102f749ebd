"""The Python programs of the manual, as it is now and as each release had it."""

import re
import sys
from typing import NamedTuple

from raw_cuda import DOUBLE_FOLDER
from releases import RELEASES, read_files
from support import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def without_prose(text):
    """The `python` blocks of a page, each with the `text` block right after it."""
    pattern = r"^```python\n.*?^```\n(?:\n```text\n.*?^```\n)?"
    return "\n".join(re.findall(pattern, text, re.MULTILINE | re.DOTALL))


class Program(NamedTuple):
    """A page's `python` blocks as one script, and the `text` blocks that it must print."""

    page: str
    script: str
    shown: tuple

    @classmethod
    def of(cls, page, text):
        code = without_prose(text)
        return cls(page, "\n".join(blocks(code, "python")), tuple(blocks(code, "text")))

    def check(self, folder):
        script = folder / "page.py"
        script.write_text(self.script)
        env = {"LD_LIBRARY_PATH": str(DOUBLE_FOLDER)} if self.page == "cuda.md" else {}
        printed = run(sys.executable, "-W", "error", script, cwd=folder, env=env)
        for shown in self.shown:
            assert shown in printed, f"{self.page} shows\n{shown}\nbut prints\n{printed}"


def programs(releases=RELEASES):
    """Maps each distinct program to a label. One that is unchanged since a release appears once."""
    editions = {"": {page.name: page.read_text() for page in PAGES}}
    editions |= {f"{release.name}-": read_files(release / "manual") for release in releases}
    labels = {}
    for prefix, pages in editions.items():
        for page, text in pages.items():
            if (program := Program.of(page, text)).script:
                labels.setdefault(program, prefix + page)
    return labels
