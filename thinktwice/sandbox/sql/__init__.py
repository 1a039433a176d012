"""Model-written SQL: one read-only SQLite query, and the comparison of its rows."""
