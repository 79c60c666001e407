"""OpenVINO's errors, each as one line."""

import re

_SOURCE_PLACE = re.compile(r"^(Exception from|Check '.*?' failed at) \S+:\d+:?", re.MULTILINE | re.DOTALL)
_LONGEST = 400


def explain(error: Exception) -> str:
    return " ".join((_SOURCE_PLACE.sub("", str(error)).strip() or repr(error)).split())[:_LONGEST]
