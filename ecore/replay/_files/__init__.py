"""A buffer's state as saved arrays, and their loading at the same or another capacity."""
