"""Records this version's public interface, which every later version must keep.

usage: python write_release_fixtures.py ../../fixtures/releases/VERSION DECLARATIONS.cpp

DECLARATIONS.cpp is a program that uses each C++ declaration that is new in this version, as that of
0.1.0 does. It refuses a folder that exists: a frozen release is never rewritten.
"""

import json
import sys
import tempfile
from pathlib import Path

from manual import PAGES, without_prose
from public_surface import describe
from releases import SUFFIX, read_files
from support import ROOT


def freeze(folder, declarations):
    with tempfile.TemporaryDirectory() as scratch:
        surface = describe(Path(scratch))
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(surface[name])}" for name in surface)
    files = {
        "surface.json": f"{{\n{lines}\n}}\n",
        f"declarations.cpp{SUFFIX}": declarations.read_text(),
    }
    for page in PAGES:
        if code := without_prose(page.read_text()):
            files[f"manual/{page.name}{SUFFIX}"] = code
    for name, text in read_files(ROOT / "examples" / "cpp").items():
        files[f"examples/{name}{SUFFIX}"] = text

    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


if __name__ == "__main__":
    freeze(Path(sys.argv[1]), Path(sys.argv[2]))
