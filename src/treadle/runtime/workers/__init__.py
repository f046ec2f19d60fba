"""Worker processes: an object lives in another process, and each call of one of its methods returns a future."""
