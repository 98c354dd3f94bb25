"""The parts of HTTP clients' and pydantic's errors as plain values, without credentials, and back.

A library is recognised by its classes' names and used only if it is loaded already.
"""

import re
from collections.abc import Iterable
from typing import Any

from affidavit.actors.usercode.errors.classes import copy_class, loaded, lost_attributes
from affidavit.contracts.values.jsontext import Json

MAX_BODY_BYTES = 4 * 2**20

_CREDENTIAL = re.compile(
    r"cookie|authorization|authentication|secret|password|^x-auth|token$"
    r"|(api|access|subscription)[-_]?key",
    re.IGNORECASE,
)
_USERINFO = re.compile(r"(?<=://)[^/?#\s]*@")
_SHORTEST_CREDENTIAL = 8
_BODY = ("content", "text", "json", "read", "aread", "iter_bytes", "aiter_bytes", "iter_content")


def is_credential(name: object, *, under: str = "headers") -> bool:
    """Whether `name` is a header that carries one, in an attribute or entry called `under`."""
    return under.lower().endswith("headers") and bool(_CREDENTIAL.search(str(name).strip('"')))


def without_credentials(tree: Json, under: str) -> Json:
    """Libraries also keep headers as plain values, as botocore does deep inside `response`."""
    match tree:
        case dict():
            return {
                key: without_credentials(item, under if key.startswith("$") else key)
                for key, item in tree.items()
                if key.startswith("$") or not is_credential(key, under=under)
            }
        case list():
            kept = (item for item in tree if not _is_credential_pair(item, under))
            return [without_credentials(item, "") for item in kept]
    return tree


def _is_credential_pair(tree: Json, under: str) -> bool:
    match tree:
        case [str(name), _] | {"$tuple": [str(name), _]}:
            return is_credential(name, under=under)
    return False


class HttpWriter:
    def __init__(self) -> None:
        self.userinfo: set[str] = set()
        """What was cut from URLs. Messages quote those URLs."""

    def parts(self, value: Any) -> tuple[str, str, Any] | None:
        """The library, the kind of thing and its parts, if `value` is one that is known here."""
        for cls in type(value).__mro__:
            match cls.__module__.partition(".")[0], cls.__name__:
                case ("httpx" | "httpx2") as library, "Response":
                    return library, "response", self._httpx_response(value)
                case "requests", "Response":
                    return "requests", "response", self._requests_response(value)
                case ("httpx" | "httpx2" | "requests") as library, "Request" | "PreparedRequest":
                    return library, "request", self._request(value)
                case ("httpx" | "httpx2") as library, "Headers":
                    return library, "headers", _headers(value.multi_items())
                case (
                    ("requests", "CaseInsensitiveDict")
                    | ("http", "HTTPMessage")
                    | ("multidict", "CIMultiDictProxy")
                ) as found:
                    return found[0], "headers", _headers(value.items())
        return None

    def _url(self, url: object) -> str | None:
        if url is None:
            return None
        if found := _USERINFO.search(str(url)):
            self.userinfo.add(found[0])
        return _USERINFO.sub("", str(url))

    def _request(self, request: Any) -> list[str | None] | None:
        return None if request is None else [request.method, self._url(request.url)]

    def _httpx_response(self, response: Any) -> dict[str, Any]:
        named = ("reason_phrase", "http_version")
        return {
            **self._response(response, response._request, response.headers.multi_items()),
            "extensions": {k: v for k, v in response.extensions.items() if k in named},
            "elapsed": vars(response).get("_elapsed"),
        }

    def _requests_response(self, response: Any) -> dict[str, Any]:
        return {
            **self._response(response, response.request, response.headers.items()),
            "url": self._url(response.url),
            "reason": response.reason,
            "elapsed": response.elapsed,
        }

    def _response(self, response: Any, request: Any, headers: Iterable[Any]) -> dict[str, Any]:
        lost, body = lost_attributes(response), _body(response, request)
        lost += [name for name in _BODY if body is None and hasattr(type(response), name)]
        lost += [n for n in ("history", "next_request") if vars(response).get(n)]
        lost += ["cookies"] if "set-cookie" in response.headers else []
        return {
            "status": response.status_code,
            "headers": _headers(headers),
            "body": body or b"",
            "encoding": response.encoding if body else None,
            "request": self._request(request),
            "lost": sorted(set(lost)),
        }


def _headers(pairs: Iterable[Any]) -> list[tuple[str, str]]:
    return [(str(name), str(value)) for name, value in pairs if not is_credential(name)]


def _body(response: Any, request: Any) -> bytes | None:
    """Only one that has been read: reading could block, and the connection may be closed."""
    body = vars(response).get("_content")
    if body is False and hasattr(response, "raw") and response.raw is None:
        return b""
    if not isinstance(body, bytes) or len(body) > MAX_BODY_BYTES:
        return None
    # Servers quote a key that they reject.
    for name, value in (getattr(request, "headers", None) or {}).items():
        for word in str(value).split() if is_credential(name) else ():
            if len(word) >= _SHORTEST_CREDENTIAL:
                body = body.replace(word.encode(errors="replace"), b"***")
    return body


def http_object(library: str, kind: str, parts: Any) -> Any:
    """Raises if the library isn't loaded."""
    match library, kind:
        case "httpx" | "httpx2", "headers":
            return loaded(library, "Headers")(parts, encoding="utf-8")
        case "httpx" | "httpx2", "request":
            return loaded(library, "Request")(*parts)
        case "httpx" | "httpx2", "response":
            return _httpx_response(library, parts)
        case "requests", "headers":
            return loaded("requests.structures", "CaseInsensitiveDict")(parts)
        case "requests", "request":
            request = loaded("requests", "PreparedRequest")()
            request.method, request.url = parts
            request.prepare_headers(None)
            return request
        case "requests", "response":
            return _requests_response(parts)
        case "http", "headers":
            message = loaded("http.client", "HTTPMessage")()
            for name, value in parts:
                message[name] = value
            return message
        case "multidict", "headers":
            return loaded(library, "CIMultiDictProxy")(loaded(library, "CIMultiDict")(parts))
    raise LookupError(library, kind)


def _httpx_response(library: str, parts: dict[str, Any]) -> Any:
    # Given the headers here, it would decompress a body that has been decompressed.
    response = loaded(library, "Response")(
        parts["status"], content=parts["body"], extensions=parts["extensions"]
    )
    response.encoding = parts["encoding"]
    return _finished(response, library, parts)


def _requests_response(parts: dict[str, Any]) -> Any:
    response = loaded("requests", "Response")()
    response.status_code, response.reason = parts["status"], parts["reason"]
    response.url, response.encoding = parts["url"], parts["encoding"]
    response._content, response._content_consumed = parts["body"], True
    return _finished(response, "requests", parts)


def _finished(response: Any, library: str, parts: dict[str, Any]) -> Any:
    response.headers = http_object(library, "headers", parts["headers"])
    if parts["request"]:
        response.request = http_object(library, "request", parts["request"])
    if parts["elapsed"] is not None:
        response.elapsed = parts["elapsed"]
    if not (lost := parts["lost"]):
        return response
    lacking = object.__new__(copy_class([type(response)], lost=lost))
    vars(lacking).update({name: part for name, part in vars(response).items() if name not in lost})
    return lacking


NOT_KEPT = "<not kept>"
"""In `errors()`, for an input or a part of a context that can't be stored or must stay hidden."""


def validation_parts(error: Any) -> tuple[list[Any], list[dict[str, Any]]] | None:
    """Its title and options, and its `errors()`. `None` for any other error."""
    cls = loaded("pydantic_core", "ValidationError")
    if cls is None or not isinstance(error, cls):
        return None
    title, _, input_type, hide_input = cls.__reduce__(error)[1]
    lines = error.errors(include_url=True)
    if hide_input:
        lines = [line | {"input": NOT_KEPT} for line in lines]
    return [title, input_type, hide_input], lines


def validation_error(cls: Any, options: list[Any], lines: list[dict[str, Any]]) -> Any:
    title, input_type, hide_input = options
    return cls.from_exception_data(title, list(map(_details, lines)), input_type, hide_input)


def _details(line: dict[str, Any]) -> dict[str, Any]:
    """Only pydantic's own kinds of error have a `url`, and it words their messages itself."""
    kind, context = line["type"], line.get("ctx")
    if "url" in line and NOT_KEPT not in (context or {}).values():
        return line
    custom = loaded("pydantic_core", "PydanticCustomError")(kind, line["msg"], context)
    return {"type": custom, "loc": line["loc"], "input": line["input"]}
