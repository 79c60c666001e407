"""Serves replicas on Ray Serve. One ingress runs the HTTP application, and calls the engines with token ids."""
