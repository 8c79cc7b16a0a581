"""A run's outcomes as plain records, and as JSON, HTML, Markdown, JUnit and terminal text."""
