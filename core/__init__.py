"""What the roles share: settings, messages, HTTP, the file exchange and spaces. Nothing here imports torch."""
