"""HTTP. Each dialect is a codec to and from the requests and deltas of `api/`."""
