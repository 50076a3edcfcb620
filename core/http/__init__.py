"""The client, the server and the token that both use."""
