"""Plans for a cell that ran out of memory."""
