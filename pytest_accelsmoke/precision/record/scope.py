"""Which operations the user chose."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import lru_cache

from pytest_accelsmoke.operations.calls import Operator
from pytest_accelsmoke.operations.names import bare_name, family_of
from pytest_accelsmoke.precision.findings import Site
from pytest_accelsmoke.precision.options import Options, chosen


@lru_cache(maxsize=1 << 16)
def names_operation(pattern: str, name: str) -> bool:
    """`conv2d`, `aten::convolution` and `conv*` all name `aten.convolution.default`, and its backward."""
    spellings = (name.lower(), bare_name(name), family_of(name))
    if any(fnmatchcase(spelling, pattern.lower()) for spelling in spellings):
        return True
    return family_of(pattern) in (family_of(name), family_of(name).removesuffix("_backward")) and "*" not in pattern


@lru_cache(maxsize=1 << 16)
def names_module(pattern: str, path: str) -> bool:
    """A module's name, with or without the class of the model before it, also names all that is inside it."""
    return bool(path) and any(
        fnmatchcase(f"{spelling}.", f"{pattern}.*") for spelling in (path, path.partition(".")[2])
    )


def names_line(pattern: str, site: Site) -> bool:
    return any(f"/{line}".endswith(f"/{pattern}") for line in (site.source, site.within))


class Scope:
    """Adds to `matched` each name of the options that an operation turns out to have."""

    def __init__(self, options: Options, matched: list[str]) -> None:
        self._options = options
        self._matched = matched
        self._unmatched = set(options.names)
        self._range = _Range(options.first, options.last) if options.first or options.last else None

    def selects(self, operator: Operator, phase: str, site: Site, step: int) -> bool:
        options = self._options

        def is_named(pattern: str) -> bool:
            return names_module(pattern, site.module) or names_operation(pattern, operator.name)

        for name in list(filter(is_named, self._unmatched)):
            self._unmatched.discard(name)
            self._matched.append(name)
        return (
            chosen(step, options.steps)
            and (self._range is None or self._range.contains(is_named, phase, site, step))
            and (not options.phases or phase in options.phases)
            and (not options.kinds or operator.kind in options.kinds)
            and (not options.ops or any(names_operation(pattern, operator.name) for pattern in options.ops))
            and (not options.modules or any(names_module(pattern, site.module) for pattern in options.modules))
            and not any(is_named(pattern) or names_line(pattern, site) for pattern in options.skip)
        )


class _Range:
    """In each step, the forward operations from one module or operation through another, and their backward."""

    def __init__(self, first: str | None, last: str | None) -> None:
        self._first, self._last = first, last
        self._step = -1
        self._open = self._closing = False
        self._sites: set[tuple[str, str]] = set()

    def contains(self, is_named: Callable[[str], bool], phase: str, site: Site, step: int) -> bool:
        if step != self._step:
            self._step, self._open, self._closing = step, self._first is None, False
        if phase == "backward":
            return (site.module, site.source) in self._sites
        at_last = self._last is not None and is_named(self._last)
        if self._closing and not at_last:
            self._open = self._closing = False
        if self._first is not None and is_named(self._first):
            self._open = True
        if self._open:
            self._closing = at_last
            self._sites.add((site.module, site.source))
        return self._open
