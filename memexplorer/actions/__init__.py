"""What changes memory, when the user asks: release, limits and fit."""
