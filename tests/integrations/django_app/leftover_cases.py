"""For Django's test runner: a run that a test leaves going must not reach the next test."""

from django.test import TransactionTestCase
from orders.models import Order

from perdure.integrations.django import runtime
from tests.integrations.django_app.workflows import BEGAN, WROTE, order_slowly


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
