"""What the user says about the Recipe: in an object, a file or keywords."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netkiln.files import StrPath
from netkiln.model.recipe import Recipe, is_recipe_file, read_changes

# A recipe file's fields and then the keywords, each with the name of where they stand.
Changes = Sequence[tuple[Mapping[str, Any], str]]


@dataclass(frozen=True)
class Settings:
    # A Recipe that was given whole. It replaces the model's own and netkiln's.
    whole: Recipe | None
    # The fields that a recipe file sets.
    written: dict[str, Any] | None
    # Another tool's settings file, which the model's format reads.
    foreign: Path | None
    changes: Changes
    # All of these as one Recipe, in which the fields that nobody set are neutral.
    asked: Recipe


def read_settings(recipe: Recipe | StrPath | None, keywords: Mapping[str, Any]) -> Settings:
    """Raises a UsageError that names the file or the command, if they make no valid Recipe."""
    whole = recipe if isinstance(recipe, Recipe) else None
    file = None if recipe is None or isinstance(recipe, Recipe) else Path(recipe).expanduser()
    foreign = file if file and not is_recipe_file(file) else None
    written = read_changes(file) if file and not foreign else None
    changes = [(written, str(file))] if written else []
    changes.append(({name: value for name, value in keywords.items() if value is not None}, "the command"))
    return Settings(whole, written, foreign, changes, with_changes(whole or Recipe(), changes))


def with_changes(recipe: Recipe, changes: Changes) -> Recipe:
    for fields, origin in changes:
        recipe = recipe.changed(fields, origin)
    return recipe
