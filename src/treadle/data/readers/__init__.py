"""From paths to files, and from files to rows."""
