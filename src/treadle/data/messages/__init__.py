"""Chat messages, from each vendor's layout to one `Conversation`."""
