"""Where the frozen releases are. `write_release_fixtures.py` makes one."""

from support import ROOT

RELEASES = sorted(each for each in (ROOT / "tests/fixtures/releases").iterdir() if each.is_dir())

# Appended to the name of each frozen source file, so that formatters and linters ignore it.
SUFFIX = ".frozen"


def read_files(folder):
    """The text of each file in a folder, frozen or not, by its original name."""
    files = (path for path in sorted(folder.iterdir()) if path.is_file())
    return {path.name.removesuffix(SUFFIX): path.read_text() for path in files}
