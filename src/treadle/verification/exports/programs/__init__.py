"""The programs that run an export, each behind the protocol in `program.py`."""
