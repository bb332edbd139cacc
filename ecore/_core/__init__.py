"""What every binding needs. It imports nothing else of ecore."""
