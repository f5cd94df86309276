"""What the runs of cells did to the kernel, and which of that a rerun would repeat."""
