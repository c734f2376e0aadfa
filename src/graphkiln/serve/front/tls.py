"""Certificates for the listeners."""

import ssl
from pathlib import Path

import grpc

from graphkiln.errors import InputError
from graphkiln.serve.files.config import read_message, read_text
from graphkiln.serve.files.models_config import serving
from graphkiln.serve.settings import Settings


def _files(settings: Settings) -> tuple[Path, Path] | None:
    if settings.tls_certificate and settings.tls_key:
        return settings.tls_certificate, settings.tls_key
    if settings.tls_certificate or settings.tls_key or settings.tls_client_ca or settings.tls_grpc_only:
        raise InputError("TLS needs both --tls-certificate and --tls-key.")
    return None


def http_context(settings: Settings) -> ssl.SSLContext | None:
    if not (files := _files(settings)) or settings.tls_grpc_only:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(*files, password="")  # so that an encrypted key fails, and does not prompt
        if settings.tls_client_ca:
            context.load_verify_locations(settings.tls_client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        named = ", ".join(str(path) for path in (*files, settings.tls_client_ca) if path)
        raise InputError(f"Cannot set up TLS from {named}: {error.strerror}.") from None
    return context


def grpc_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    if settings.ssl_config_file:
        config = read_message(settings.ssl_config_file, serving.SSLConfig())
        if config.client_verify and not config.custom_ca:
            raise InputError(f"{settings.ssl_config_file} sets client_verify, so it needs a custom_ca.")
        certificate, key, client_ca = config.server_cert, config.server_key, config.custom_ca * config.client_verify
    elif files := _files(settings):
        certificate, key = map(read_text, files)
        client_ca = read_text(settings.tls_client_ca) if settings.tls_client_ca else ""
    else:
        return None
    checks_clients = bool(client_ca or settings.tls_client_ca)
    return grpc.ssl_server_credentials(
        [(key.encode(), certificate.encode())], client_ca.encode() or None, checks_clients
    )
