"""The public objects: thin faces that join the parts."""
