"""Model families, written once against `Ops`."""
