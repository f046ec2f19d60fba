"""Loading reward functions, and scoring rollouts with them."""
