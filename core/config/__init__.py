"""From a config file to validated settings, with the user's code kept apart."""
