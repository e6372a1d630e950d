"""Text on its way in from files, and on its way out to a terminal."""
