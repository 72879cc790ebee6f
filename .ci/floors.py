"""Prints the oldest release of each dependency that pyproject.toml allows, as constraints for pip."""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).resolve().parents[1] / "pyproject.toml"


def users_requirements() -> list[str]:
    """Those of the package and of every extra but `dev`."""
    project = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]
    requirements = list(project["dependencies"])
    for extra, more in project["optional-dependencies"].items():
        if extra != "dev":
            requirements += more
    return requirements


def at_its_floor(requirement: str) -> str:
    name, floor = re.match(r"([\w.-]+)>=([\d.]+)", requirement).groups()
    return f"{name}=={floor}"


if __name__ == "__main__":
    print("\n".join(map(at_its_floor, users_requirements())))
