"""Building many modules ahead of time into a bundle."""
