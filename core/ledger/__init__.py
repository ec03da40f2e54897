"""The rules of a commit, written once over `Tables`, so that a store only keeps and finds."""
