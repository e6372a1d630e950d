"""The words that all parts share: span kinds, well-known names, tables and dtypes."""
