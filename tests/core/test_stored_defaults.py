"""A field that is left out of a stored message or event keeps the meaning that it was stored with."""

import pytest

from perdure.core.log import events as ev
from perdure.core.messages import MESSAGE_CONTENT


@pytest.mark.parametrize(("field", "queues"), [("", False), (',"queue":true', True)])
def test_a_stored_send_waits_its_turn_only_if_it_says_so(field, queues):
    assert MESSAGE_CONTENT.decode(f'{{"name":"ship"{field}}}').queue is queues


@pytest.mark.parametrize(("field", "queued"), [("", False), (',"queued":true', True)])
def test_a_stored_transition_was_queued_only_if_it_says_so(field, queued):
    [event] = ev.EVENTS.decode(f'[{{"type":"transition_accepted","name":"ship","message":"m"{field}}}]')
    assert event.queued is queued
