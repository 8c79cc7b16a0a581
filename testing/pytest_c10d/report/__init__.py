"""A run's outcomes as plain records, and those as JSON, HTML, Markdown and terminal text."""
