"""Times every public call beside a plain baseline. `table.py` says how to add a row."""
