"""Other tools' file formats and event names, as far as several parts need them."""
