"""Patterns for the string formats of JSON Schema and of pydantic.

Each matches only valid values, though not all.
"""

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([1-9][0-9]{{3}}-({_DAY})|([1-9][0-9]{_FOURTH}|([2468][048]|[13579][26])00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,6}})?(Z|[+-]{_MINUTE})"
_N = "[0-9]{1,5}"  # Python's timedelta overflows on much more.
_HOURS = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_DURATION = f"P(({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)({_HOURS})?|{_HOURS}|{_N}W)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-f]{1,4}"
_IPV6 = "({})".format(
    "|".join(
        [f"{_HEX}(:{_HEX}){{7}}", f"::({_HEX}(:{_HEX}){{0,6}})?", f"({_HEX}:){{7}}:"]
        + [f"({_HEX}:){{{n}}}:({_HEX}(:{_HEX}){{0,{6 - n}}})?" for n in range(1, 7)]
    )
)
_IPV4_INTERFACE = f"{_IPV4}/(3[0-2]|[12]?[0-9])"
_IPV6_INTERFACE = f"{_IPV6}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"
# A network has no host bits, which is simple to say where its prefix ends with a group of digits.
_IPV4_NETWORK = "|".join(r"\.".join([_OCTET] * n + ["0"] * (4 - n)) + f"/{8 * n}" for n in range(5))
_IPV6_NETWORK = "|".join(["::/0", *(f"({_HEX}:){{1,{n}}}:/{16 * n}" for n in range(1, 8))])

_HOST = r"([a-z0-9]+(-[a-z0-9]+)*\.)+[a-z]{2,}"
_EMAIL = rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}"
_IN_PATH = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})"
_URI = f"https?://{_HOST}(:[0-9]{{1,4}})?(/{_IN_PATH}*)?(#{_IN_PATH}*)?"
_URI_REFERENCE = f"{_URI}|/?([A-Za-z0-9._~-]+/?)*(#{_IN_PATH}*)?"
_POINTER = "(/([^/~]|~[01])*)*"
_BASE64 = "({0}{{4}})*({0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?"


def _uuid(version: str, variant: str) -> str:
    return "{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}".format(
        "[0-9a-f]", version, variant
    )


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    **dict.fromkeys(["email", "idn-email"], _EMAIL),
    "name-email": f"[A-Za-z]+( [A-Za-z]+)* <{_EMAIL}>",
    # Four labels of this length stay within the limits of 63 characters each and 253 in all.
    **dict.fromkeys(
        ["hostname", "idn-hostname"],
        r"([a-z0-9]{1,20}(-[a-z0-9]{1,12})?\.){0,3}[a-z][a-z0-9]{0,19}",
    ),
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    **dict.fromkeys(["uri", "iri"], _URI),
    **dict.fromkeys(["uri-reference", "iri-reference"], _URI_REFERENCE),
    "uri-template": rf"(https?://{_HOST})?([A-Za-z0-9._~/?=&-]|\{{[A-Za-z0-9_]+\}})*",
    "uuid": _uuid("[0-9a-f]", "[0-9a-f]"),
    **{f"uuid{version}": _uuid(version, "[89ab]") for version in "1345678"},
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "regex": r"\^?(([A-Za-z0-9 _@:/,.-]|\\[dws.]|\[(a-z|A-Z|0-9|_)+\])[*+?]?|\|)*\$?",
    "base64": _BASE64.format("[A-Za-z0-9+/]"),
    "base64url": _BASE64.format("[A-Za-z0-9_-]"),
}
