"""Runs OpenVINO IR models. Only `worker/`, which runs in a process of its own, imports OpenVINO."""
