"""A workflow's document shows its progress to any process."""

import pytest

from perdure import Invalid, NotFound, receive, update_data, workflow
from tests.stage import Stage, do
from tests.waiting import reaches


@workflow
async def upload() -> None:
    await receive("begin")
    update_data({"total": 2, "done": 0})
    await do("first")
    update_data({"done": 1})
    await receive("more")
    update_data({"done": 2})


async def test_a_client_reads_the_progress_and_a_replay_repeats_no_version(store_url):
    stage = Stage(store_url)
    async with stage.running(upload) as run:
        await reaches(run, "waiting")
        with pytest.raises(NotFound, match="no data yet"):
            await run.data()
        await run.signal("begin")
        await stage.sees("first")
        await reaches(run, "waiting")
    async with stage.resumed() as run:
        assert (await run.data()).data == {"total": 2, "done": 1}
        await run.signal("more")
    async with stage.resumed(upload) as run:
        await run.result()
        assert [version.data for version in await run.history()] == [
            {"total": 2, "done": n} for n in range(3)
        ]


@pytest.mark.parametrize(
    "delta", [[1], {"ratio": float("nan")}, {"file": object()}], ids=["list", "nan", "object"]
)
async def test_a_delta_that_cannot_be_stored_fails_the_run_by_name(delta):
    @workflow
    async def wrong() -> None:
        update_data(delta)

    error = await Stage().failure(wrong)
    assert isinstance(error.__cause__, Invalid) and "the delta" in str(error)
