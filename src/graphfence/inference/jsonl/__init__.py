"""A file of prompts in, and a file of results out, which a later run can resume."""
