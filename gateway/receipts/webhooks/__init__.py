"""Pushing receipts to a URL. `sender.py` keeps the order, and is the place to start."""
