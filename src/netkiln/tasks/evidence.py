"""What is known of a Card so far. Each source fills only the fields that those above it leave open."""

from collections.abc import Mapping
from typing import Any

from netkiln.model.card import Origin

Claims = Mapping[str, Any]


class Evidence:
    def __init__(self) -> None:
        self.claims: dict[str, Any] = {}
        self.origins: dict[str, Origin] = {}

    def add(self, origin: Origin, claims: Claims) -> None:
        """Takes the claims that are still open, and that are about the task and the layout already settled."""
        if self.claims.get("task", "detect") != "detect" or self._contradicts(claims, "decoding.layout"):
            claims = {name: value for name, value in claims.items() if not name.startswith("decoding.")}
        if "labels" in self.claims and len(self.claims["labels"]) != len(claims.get("colors", ())):
            claims = {name: value for name, value in claims.items() if name != "colors"}
        for name in claims.keys() - self.claims.keys():
            self.claims[name], self.origins[name] = claims[name], origin
        if "decoding.layout" in self.claims and "task" not in self.claims:
            self.add(origin, {"task": "detect"})

    def has(self, part: str) -> bool:
        return any(name.startswith(f"{part}.") for name in self.claims)

    def _contradicts(self, claims: Claims, name: str) -> bool:
        return name in self.claims and claims.get(name, self.claims[name]) != self.claims[name]
