"""The stores that tests run on."""

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def sqlite_url(tmp_path):
    return str(tmp_path / "store.db")


@pytest.fixture(params=["sqlite"])
def durable_url(request):
    """An empty store that several runtimes and processes can share."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=["memory", "sqlite"])
def store_url(request):
    """An empty store of each kind."""
    return "memory://" if request.param == "memory" else request.getfixturevalue(f"{request.param}_url")
