"""Searches for the changes that lower a peak, checks them, and makes a plan of them."""
