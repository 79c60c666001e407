"""Turns OpenVINO's errors into single lines."""

import re

from tokenmill.openvino.messages import Count, Counted, Output, Progress, Start

_SOURCE_PLACE = re.compile(r"^(Exception from|Check '.*?' failed at) \S+:\d+:?", re.MULTILINE | re.DOTALL)
_LONGEST = 400


def explain(error: Exception) -> str:
    return " ".join((_SOURCE_PLACE.sub("", str(error)).strip() or repr(error)).split())[:_LONGEST]


def failure(command: Start | Count, error: Exception) -> Progress | Counted:
    if isinstance(command, Count):
        return Counted(command.job, 0, explain(error))
    return Progress([Output(command.job, [], fault=f"OpenVINO failed: {explain(error)}")])
