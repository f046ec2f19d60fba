"""Muon and QK-clip. They import neither recipes nor transformers, so that `treadle.Muon` works in any loop."""
