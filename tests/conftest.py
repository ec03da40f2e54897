"""The stores that tests run on."""

import os

import pytest
from hypothesis import settings

from tests import postgres

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def _cluster():
    if postgres.binaries() is None:
        (pytest.fail if os.environ.get("PERDURE_NO_SKIP") else pytest.skip)(postgres.HINT)
    # No test cuts the machine's power, and a sync for each new table would be most of a test's time.
    return postgres.Cluster(fsync="off", shared_buffers="32MB", max_connections=200)


@pytest.fixture(scope="session")
def cluster():
    """One for each pytest process. A test that stops the server takes `own_cluster`."""
    with _cluster() as running:
        yield running


@pytest.fixture
def own_cluster():
    with _cluster() as running:
        yield running


@pytest.fixture
def postgres_url(cluster):
    return cluster.new_store()


@pytest.fixture
def sqlite_url(tmp_path):
    return str(tmp_path / "store.db")


@pytest.fixture(params=["sqlite", "postgres"])
def durable_url(request):
    """An empty store that several runtimes and processes can share."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def store_url(request):
    """An empty store of each kind."""
    return "memory://" if request.param == "memory" else request.getfixturevalue(f"{request.param}_url")
