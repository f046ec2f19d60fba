"""Routing replay (R3): the trainer sends each token to the experts that the sampler chose for it.

A token's route is the experts that it goes to, in each layer that has a learned router.
"""
