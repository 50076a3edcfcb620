"""What all roles share. Nothing here imports torch."""
