"""The routes and metrics that clients of OpenVINO Model Server expect."""
