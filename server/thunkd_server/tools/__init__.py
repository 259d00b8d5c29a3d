"""In-process running, checking and inspection of one module, for the command line."""
