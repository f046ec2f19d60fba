import treadle


class Focal(treadle.Objective):
    """Cross-entropy that cares less about the tokens that are already likely."""

    def __init__(self, gamma=2):
        self.gamma = gamma

    def divisors(self, samples):
        """Counted over the whole step, on all ranks."""
        return {"focal": sum(sample.trained for sample in samples)}

    def terms(self, pack, head):
        """Summed over one pack."""
        log_probs = head.scores().log_probs
        losses = -((1 - log_probs.exp()) ** self.gamma) * log_probs
        return {"focal": (pack.weights * losses).sum(), "perplexing": treadle.Measure(log_probs < -5)}
