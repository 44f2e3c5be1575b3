"""The folder that is put first on PYTHONPATH for the processes of a check."""
