"""Defines how the server listens, whom it admits, and what it limits."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from tokenmill import validation
from tokenmill.errors import InvalidInputError
from tokenmill.sampling_params import MAX_LOGPROBS
from tokenmill.server.profile import Profile


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: Sequence[str] = field(default=(), repr=False)
    allowed_hosts: Sequence[str] = ()  # further names that it answers to without a key
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None  # if given, each client must show a certificate that these signed

    max_request_bytes: int = 32 * 2**20
    max_pending_seqs: int = 4096  # running or waiting
    max_request_memory: int | None = None  # for all the requests in progress; by default it follows the machine
    max_backlog: int = 16384  # tokens of one stream that its client has not read
    max_logprobs: int = 20
    upload_timeout: float = 60  # seconds of silence in the middle of a body
    reader_timeout: float = 60  # seconds for which a stream's client may read nothing
    ping_interval: float = 5
    opening_delay: float = 0.5  # seconds that a stream's status waits, in case the request fails at once
    stall_timeout: float = 300
    shutdown_timeout: float = 30

    enable_metrics: bool = True
    profile: Profile = field(default_factory=Profile)
    verbose_response: bool = False
    enable_force_include_usage: bool = False
    enable_tokenizer_info_endpoint: bool = False
    enable_server_dev_mode: bool = False
    enable_runtime_lora: bool = False
    enable_priority: bool = False
    allow_model_management: bool = False
    log_requests: bool = True
    log_prompts: bool = False
    log_outputs: bool = False
    max_log_len: int = 256

    def __post_init__(self) -> None:
        validation.integer("port", self.port, 0, 65535)
        validation.integer("max_request_bytes", self.max_request_bytes, 1, 2**40)
        if self.max_request_memory is not None:
            validation.integer("max_request_memory", self.max_request_memory, 2**20, 2**44)
        validation.integer("max_pending_seqs", self.max_pending_seqs, 1)
        validation.integer("max_logprobs", self.max_logprobs, 0, MAX_LOGPROBS)
        validation.integer("max_log_len", self.max_log_len, 0)
        validation.number("ping_interval", self.ping_interval, 0.01, 3600)
        validation.number("stall_timeout", self.stall_timeout, 0.01, 10**6)
        validation.number("shutdown_timeout", self.shutdown_timeout, 0, 10**6)
        if not all(key and key == key.strip() and key.isprintable() for key in self.api_keys):
            raise InvalidInputError("api_key", "must not be empty, nor start or end with a space")
        for entry in self.allowed_hosts:
            host_pattern(entry)
        if (self.ssl_keyfile or self.ssl_ca_certs) and not self.ssl_certfile:
            raise InvalidInputError("ssl_certfile", "is needed for TLS", "name the server's certificate")
        for name in ("allowed_methods", "allowed_headers", "allow_credentials"):
            if not self.allowed_origins and getattr(self, name) != getattr(Settings, name):
                raise InvalidInputError(name, "applies to other origins", "name them with --allowed-origins")


def host_pattern(entry: str) -> str:
    """Returns the name in an entry of `allowed_hosts`, as browsers spell it. A scheme and a port are ignored."""
    with suppress(ValueError):
        name = urlsplit(entry if "://" in entry else f"//{entry}").hostname or ""
        name = re.sub(r"^\.", "*.", name).removesuffix(".").encode("idna").decode()
        if re.fullmatch(r"\*|(\*\.)?[\w.:-]+", name):
            return name
    validation.refuse("allowed_hosts", "names such as llm.example.com or *.example.com, separated by commas", entry)
