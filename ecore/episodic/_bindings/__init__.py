"""The episodic memories' Cython bindings."""
