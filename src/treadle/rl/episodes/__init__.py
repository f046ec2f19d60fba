"""What an episode is, whoever drives it: an agent, the recipe's tools, or a single prompt."""
