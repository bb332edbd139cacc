"""The replay buffer's Cython bindings."""
