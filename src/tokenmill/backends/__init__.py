"""The `Ops` interface, and the devices that implement it."""
