"""The formats in which a source model's weights are stored. `docs/formats.md` lists them.

Each quantised format has a module that joins a weight's codes and scales into one `TensorEntry`, which decodes any
region of itself. Loading, sharding and exporting then treat it as any other tensor. Start at `stored_model.py`.
"""
