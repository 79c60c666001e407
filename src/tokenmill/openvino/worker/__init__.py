"""The process that runs openvino-genai."""
