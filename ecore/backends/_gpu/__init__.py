"""Finds, tries and shares the GPUs that the `faiss-gpu` backend searches on."""
