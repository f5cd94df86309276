"""The user's texts: their trees, the names that they use, and the smallest edits to them."""
