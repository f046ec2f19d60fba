"""From a step's samples to packs, which are micro-batches of unpadded samples."""
