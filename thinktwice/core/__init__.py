"""The types and the event loop that every layer uses. Importing it does not load DSPy."""
