"""What a string's `format` asks for, in keywords that llguidance enforces.

To JSON Schema a format that it does not define is an annotation. Those of pydantic are still enforced where
that is simple, because pydantic will parse the answer.
"""

from disagg_core.record import Json

_BUILT_IN = ("duration", "email", "hostname", "ipv4", "ipv6", "uri")
_HEX = "[0-9a-fA-F]"
_PATH_CHARACTER = f"([-A-Za-z0-9._~!$&'()*+,;=@]|%{_HEX}{{2}})"
_QUERY = f"({_PATH_CHARACTER}|[:/?])*"
_RELATIVE_URI = rf"^/?({_PATH_CHARACTER}+/*)*(\?{_QUERY})?(#{_QUERY})?$"
_URI_REFERENCE = {"anyOf": [{"format": "uri"}, {"pattern": _RELATIVE_URI}]}
_POINTER = "(/([^/~]|~[01])*)*"
# llguidance's own dates allow 29 February in any year, and its times a 61st second in any minute.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAYS = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"({_YEAR}-({_DAYS})|{_LEAP_YEAR}-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"


def _uuid(version: str, variant: str) -> str:
    return f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}$"


def _base64(letter: str) -> str:
    return f"^({letter}{{4}})*({letter}{{2}}==|{letter}{{3}}=)?$"


FORMATS: dict[str, Json] = {
    **{name: {"format": name} for name in _BUILT_IN},
    **{f"uuid{version}": {"pattern": _uuid(version, "[89abAB]")} for version in "1345678"},
    "uuid": {"pattern": _uuid(_HEX, _HEX)},
    "date": {"pattern": f"^{_DATE}$"},
    "time": {"pattern": f"^{_TIME}$"},
    "date-time": {"pattern": f"^{_DATE}T{_TIME}$"},
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "iri": {"format": "uri"},
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "json-pointer": {"pattern": f"^{_POINTER}$"},
    "relative-json-pointer": {"pattern": f"^(0|[1-9][0-9]*)(#|{_POINTER})$"},
    "uri-template": {"pattern": rf"^([-A-Za-z0-9._~!$&()*+,;=@:/?#]|%{_HEX}{{2}}|\{{[+#./;?&]?\w+\}})*$"},
    "base64": {"pattern": _base64("[A-Za-z0-9+/]")},
    "base64url": {"pattern": _base64("[A-Za-z0-9_-]")},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "multi-host-uri": {"format": "uri"},
}

NAME_FORMATS = ("date", "date-time", "time", "uuid")
"""Only a pattern can bind the names of an object, and these formats are patterns."""
