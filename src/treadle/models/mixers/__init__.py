"""Mixers: the modules of a layer that mix tokens outside the attention interface, such as Mamba or a convolution.

In a pack, a mixer's state would run on from one sample into the next. `finding` finds them by running the architecture,
and `packing` makes each run in one of two ways:

- `packed_functions`: the stock forward pass runs once on the whole pack, with the scans and convolutions that it calls
  replaced by those of `kernels/scans/`. A shared prefix is computed once.
- `per_sample`: the stock module is called for each sample. That is right for any mixer, but repeats a shared prefix.
"""
