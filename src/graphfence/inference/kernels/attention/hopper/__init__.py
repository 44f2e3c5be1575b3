"""Attention of the chunks of prompts on SM90, in Gluon. `prefill.py` is the place to start."""
