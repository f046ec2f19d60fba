"""What `Trainer` needs in a user's own loop: its setup, its run folder, and the rows and prompts it is given."""
