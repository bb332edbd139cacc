"""This extension has a C interface only, declared in _recycling.pxd."""
