"""SHA-256 fingerprints of JSON values."""

import hashlib
import json


def of_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
