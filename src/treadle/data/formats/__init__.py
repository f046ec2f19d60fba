"""Row formats: which one a file has, and what each row then means."""
