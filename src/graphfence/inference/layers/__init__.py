"""The kinds of layer that a decoder is built from, one in each file. Start with `base.py`."""
