"""Patterns for JSON Schema's string formats. Each matches only valid values, though not all."""

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([1-9][0-9]{{3}}-({_DAY})|([1-9][0-9]{_FOURTH}|([2468][048]|[13579][26])00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,6}})?(Z|[+-]{_MINUTE})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"([a-z0-9]+(-[a-z0-9]+)*\.)+[a-z]{2,}"
_IN_URI = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": f"https?://{_HOST}(:[0-9]{{1,4}})?(/{_IN_URI}*)?(#{_IN_URI}*)?",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}
