"""Statistics of a run's rows, and their presentation as text, plots, HTML and CSV."""
