"""Other tools' command lines and files, translated to our options and our server."""
