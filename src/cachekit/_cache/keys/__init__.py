"""Cache keys. A key hashes named components that describe the program and the machine."""

import hashlib
import json
from collections.abc import Mapping


def compute_digest(data: bytes | memoryview | str) -> str:
    if isinstance(data, str):
        data = data.encode(errors="surrogatepass")
    return hashlib.sha256(data).hexdigest()


def compute_cache_key(components: Mapping[str, str]) -> str:
    return compute_digest(json.dumps(components, sort_keys=True))
