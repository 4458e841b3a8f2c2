"""What to do about a database's error, going by its words, which are all that drivers share."""

import re

# The first that fits decides.
_ADVICE = {
    r"gssapi.*(not (supported|compiled)|without)|gssencmode.*(not compiled|no gssapi)": (
        "This driver was built without Kerberos. Log in with a password or a certificate, or copy "
        "the CDM with `ohdsi-lite load` and a driver that has Kerberos."
    ),
    r"command denied|permission (was )?denied for|permission was denied|insufficient priv": (
        "Ask the administrator to grant this user SELECT on the CDM and its vocabulary."
    ),
    r"pg_hba|not allowed to connect|not permitted to log in|access denied .* to database": (
        "The server does not admit this user from here. Ask its administrator."
    ),
    r"password|access denied|login failed|authentication failed": (
        "Check the user's name, and the password in the environment variable {variable}."
    ),
    r"database .* does not exist|unknown database|cannot open database": (
        "Check the name of the database, and of the schema."
    ),
    r"translate host name|resolve host|name or service not known|getaddrinfo": (
        "Check the name of the host, and that you are on its network."
    ),
    r"too many (clients|connections)|connection slots|starting up|shutting down": (
        "The server takes no connection now. Try again later."
    ),
    r"connection refused|timeout expired|timed out|unreachable|can't connect|on socket": (
        "Check the host and port, that the server is running, and that no firewall is in the way."
    ),
    r"\b(ssl|tls)\b(?! syscall)|certificate": "Check the URL's settings for TLS, and certificates.",
}


def advice_on(error: str, variable: str) -> str | None:
    """`variable` is the one in the environment that holds the password."""
    fitting = (advice for words, advice in _ADVICE.items() if re.search(words, error, re.I))
    return next((advice.format(variable=variable) for advice in fitting), None)
