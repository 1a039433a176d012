"""One module for each command. A command function's docstring is its `--help` text."""
