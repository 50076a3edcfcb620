"""What a command prints, and the files that it makes for the user."""
