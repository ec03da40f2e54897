"""For Django's test runner: a run that a test leaves going must not reach the next test."""

from django.core.management import call_command
from django.test import SimpleTestCase, TestCase, TransactionTestCase
from orders.models import Order

from perdure.integrations.django import runtime
from tests.integrations.django_app.workflows import BEGAN, WROTE, census, idle, order_slowly


class LeavingARun(TransactionTestCase):
    kind = "plain"

    def test_1_ends_while_a_step_is_running(self):
        BEGAN.clear()
        WROTE.clear()
        runtime().start(order_slowly, self.kind)
        assert BEGAN.wait(30)

    def test_2_finds_neither_the_run_nor_its_rows(self):
        assert WROTE.wait(30)
        assert Order.objects.count() == 0
        assert list(runtime().runs()) == []


class LeavingAnAsyncStep(LeavingARun):
    kind = "async"


class WithNoSignalAfterTheFlush(LeavingARun):
    available_apps = ["orders", "tests.integrations.django_app"]


class WithNoDatabase(SimpleTestCase):
    def test_1_leaves_a_run(self):
        assert runtime().start(idle.options(id="idle")).created

    def test_2_does_not_find_it(self):
        assert runtime().start(idle.options(id="idle")).created


class AfterAnAsyncTest(TestCase):
    async def test_1_opens_the_runtime_on_another_thread(self):
        assert runtime().start(idle.options(id="idle")).created

    def test_2_has_its_own_runtime_whose_steps_see_its_rows(self):
        assert runtime().start(idle.options(id="idle")).created
        Order.objects.create(item="tea")
        assert runtime().start(census).result(timeout=30) == 1


class FlushingByItself(TransactionTestCase):
    def test_its_runs_go_on(self):
        run = runtime().start(idle)
        call_command("flush", interactive=False)
        assert [info.id for info in runtime().runs()] == [run.id]
