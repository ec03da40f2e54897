"""A runtime says what its store can do, before it is opened."""

import pytest

from perdure import BlockingRuntime, Runtime


@pytest.mark.parametrize("kind", [Runtime, BlockingRuntime])
def test_capabilities_follow_the_store(kind, store_url):
    can = kind(store=store_url).capabilities
    assert can.durable == (store_url != "memory://")
    assert can.notifications == (not store_url.endswith(".db"))
    assert can.fence
