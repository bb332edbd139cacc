"""The parts of a memory's saved state that need more than a copy: holes, and a new capacity."""
