"""The pure tensor IR. Start with `ir.py`; `ops.py` lists the functions that build graphs."""
