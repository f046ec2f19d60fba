"""Muon and QK-clip. They know no recipe and no transformers, so that `treadle.Muon` serves in anyone's loop."""
