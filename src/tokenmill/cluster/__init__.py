"""Replicas on Ray Serve: one ingress runs the HTTP application, and calls the engines with token ids."""
