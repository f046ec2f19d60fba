"""The names of the files by which several layers recognise a model's folder."""

ADAPTER_CONFIG = "adapter_config.json"  # PEFT's, in a folder that holds an adapter
EXPORT_STAMP = "treadle.json"  # the last file that an export writes, so one that has it is whole
