"""Translates other tools' command lines and files to our options and our server."""
