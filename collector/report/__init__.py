"""The HTML report: `content` computes it, and `page` renders it."""
