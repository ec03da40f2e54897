"""Workflows: async functions that are replayed from their log."""
