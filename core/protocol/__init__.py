"""What the roles say to each other, and what a run says of itself."""
