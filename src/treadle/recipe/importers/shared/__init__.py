"""The keys that several trainers have in common."""
