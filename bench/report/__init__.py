"""Keeps results as JSON, and renders the manual's tables and plots from them."""
