"""Finds rewrites that need less memory, and checks that they give the same result."""
