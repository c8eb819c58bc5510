"""A result as terminal text, JSON, JUnit, Markdown or HTML."""
