"""How each kind of layer keeps its state in the cache: attention, mixers, indexers and routers."""
