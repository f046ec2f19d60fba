"""Recurrences (scans) and causal convolutions on a pack, whose segments form a forest (see `AttentionLayout`).

A root starts from an empty state, and a child from the state in which its parent ends. So a shared prefix is computed
once, and gradients flow back into it from all its children.

A scan takes activations of [tokens, heads, size], then weights of [heads, size], then the layout. It returns
[tokens, heads, size], and treats each head by itself. An input with fewer heads shares each among neighbouring heads,
as keys do in grouped-query attention. `backends` lists the operations, in plain PyTorch and in other libraries.
"""
