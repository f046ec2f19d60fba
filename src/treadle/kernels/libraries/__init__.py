"""Back ends from other libraries."""
