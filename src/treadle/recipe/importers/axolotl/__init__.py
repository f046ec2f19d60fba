"""The importer of axolotl's recipes."""
