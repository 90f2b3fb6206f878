"""Every shortcut past the plain operators, and the conditions under which it gives the same result.

`backend.py` is the back ends' interface. Nothing here imports the model: its classes register in `stock.py`.
"""
