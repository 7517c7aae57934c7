"""Units, text and the operating system: what every other part may use."""
