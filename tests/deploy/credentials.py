from tests.deploy.daemons import LOOPBACK, run_program


def write_certificate(directory):
    """A self-signed certificate for loopback. Returns the paths of it and of its key."""
    certificate, key = directory / "tls.crt", directory / "tls.key"
    names = ["-subj", "/CN=localhost", "-addext", f"subjectAltName=IP:{LOOPBACK},DNS:localhost"]
    run_program("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names, "-keyout", key, "-out", certificate)
    return certificate, key
