"""The book of races."""
