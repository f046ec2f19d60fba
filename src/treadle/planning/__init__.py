"""Memory and time estimates from row statistics, and the settings that `auto` picks."""
