"""The stock plugins, for `Runtime(plugins=[...])`."""

from perdure.plugins.breaker import circuit_breaker
from perdure.plugins.repeats import debounce, unique
from perdure.plugins.telemetry import opentelemetry

__all__ = ["circuit_breaker", "debounce", "opentelemetry", "unique"]
