"""Handles the routes that clients of OpenVINO Model Server expect."""
