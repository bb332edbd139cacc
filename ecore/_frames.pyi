"""This extension has a C interface only, declared in _frames.pxd."""

CHUNK_BYTES: int
