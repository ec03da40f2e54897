"""The stock plugins."""
