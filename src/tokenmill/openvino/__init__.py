"""The engine for OpenVINO IR. Only `worker/`, which runs in a process of its own, imports OpenVINO."""
