"""Adapters to other libraries: Django, Hatchet, two agent frameworks, and `logging`."""
