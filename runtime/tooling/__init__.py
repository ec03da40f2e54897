"""What the console and `perdure.testing` are given, beyond the public API."""
