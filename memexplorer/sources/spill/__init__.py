"""A CuPy allocator that keeps some blocks in the host's memory, at their own device addresses."""
