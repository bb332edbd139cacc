"""Reads a buffer's declarations and options from Gymnasium's objects, without importing it."""
