"""`objective.agent`: episodes that the user's own program plays, through the OpenAI protocol."""
