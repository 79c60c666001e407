"""Serves models over HTTP. Each dialect translates its API to and from the inputs and events of `api/`."""
