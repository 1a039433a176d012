"""Running model-written Python. Imported only inside a worker."""
