import pytest

from gloo_ranks import gloo_jobs


@pytest.fixture(scope="session")
def on_gloo():
    with gloo_jobs() as run:
        yield run
