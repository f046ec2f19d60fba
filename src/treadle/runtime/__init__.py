"""Worker processes, the background event loop, signals, the machine, optional imports and errors."""
