"""What tests with real processes start from."""

import pytest

from tests.processes.crew import Crew


@pytest.fixture
async def crew(tmp_path):
    async with Crew(tmp_path) as crew:
        yield crew
        for child in crew.children:
            print(f"process {child.pid} said {child.lines[-20:]} and logged:\n{child.log[-2000:]}")
