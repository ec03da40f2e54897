"""The stores that tests run on."""

import gc
import os
import shutil
import signal

import pytest
from hypothesis import settings

from tests import postgres, redis_server

MEMORY = "/dev/shm"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the programs that tests start and interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Spares each later collection of garbage the many libraries that the tests have imported."""
    gc.collect()
    gc.freeze()


def _cluster():
    if postgres.binaries() is None:
        (pytest.fail if os.environ.get("PERDURE_NO_SKIP") else pytest.skip)(postgres.HINT)
    # No test cuts the machine's power, and a sync for each new table would be most of a test's time.
    options = {"fsync": "off", "shared_buffers": "32MB", "max_connections": 200, "max_wal_size": "128MB"}
    # Removing its tens of thousands of files from a disk can take half a minute.
    roomy = os.access(MEMORY, os.W_OK) and shutil.disk_usage(MEMORY).free > 4 * 2**30
    return postgres.Cluster(MEMORY if roomy else None, **options)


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


@pytest.fixture(scope="session")
def new_redis():
    """Takes settings, and gives a server to start by `with`."""
    if not redis_server.installed():
        (pytest.fail if os.environ.get("PERDURE_NO_SKIP") else pytest.skip)(redis_server.HINT)
    return redis_server.RedisServer


@pytest.fixture(scope="session")
def shared_redis(new_redis):
    """One for each pytest process. A test that stops the server or changes its settings takes `own_redis`."""
    with new_redis() as running:
        yield running


@pytest.fixture
def own_redis(new_redis):
    with new_redis() as running:
        yield running


@pytest.fixture
def redis_url(shared_redis):
    return shared_redis.new_store()


@pytest.fixture
def sqlite_url(tmp_path):
    return str(tmp_path / "store.db")


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def durable_url(request):
    """An empty store that several runtimes and processes can share."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=["memory", "sqlite", "postgres", "redis"])
def store_url(request):
    """An empty store of each kind."""
    return "memory://" if request.param == "memory" else request.getfixturevalue(f"{request.param}_url")
