"""Plans for a whole notebook, whose cells are joined into one text."""
