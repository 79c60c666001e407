"""Reads OpenVINO Model Server's flags, graph.pbtxt and config.json."""
