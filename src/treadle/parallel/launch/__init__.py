"""Starting the ranks, and finding each one's place."""
