"""What the keywords of subschemas mean together, and for a given value."""

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from specjax._grammar.automaton import NoAutomaton
from specjax.constraints import _pattern
from specjax.constraints._budget import Budget
from specjax.constraints._expression import Dfa, Expression
from specjax.constraints._nfa import intersect
from specjax.constraints._numbers import inclusive
from specjax.constraints._shapes import Location
from specjax.constraints._subschema import TYPES, Subschema, is_number

_KINDS = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_COUNTED: dict[type, str] = {str: "Length", list: "Items", dict: "Properties"}


class Branch(NamedTuple):
    """One way through the combinators of a schema."""

    parts: Location  # Their other keywords all hold.
    rivals: tuple[tuple[Subschema, Subschema], ...]  # a `oneOf`, and a branch that must not hold


class Keywords:
    """Every method is bounded by the budget, which `re` and jsonschema could not be."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._branches: dict[Subschema, list[Branch] | None] = {}
        self.expression = functools.cache(self._expression)
        self._dfa = functools.cache(lambda *key: intersect([self.expression(*key)], budget))
        self._enum = functools.cache(self._enum_keys)

    def branches(self, location: Location) -> list[Branch]:
        return self._product([self._branches_of(part) for part in location])

    def _branches_of(self, schema: Subschema) -> list[Branch]:
        if schema not in self._branches:
            self._branches[schema], rules = None, schema.rules
            says_more = bool(rules.keys() - {"allOf", "anyOf", "oneOf"})
            factors = [[Branch((schema,) * says_more, ())], self.branches(rules.get("allOf", ()))]
            if "anyOf" in rules:
                factors.append([b for part in rules["anyOf"] for b in self._branches_of(part)])
            if "oneOf" in rules:
                factors.append([])
                for i, part in enumerate(rules["oneOf"]):
                    rivals = tuple((schema, r) for j, r in enumerate(rules["oneOf"]) if j != i)
                    factors[-1] += self._product([self._branches_of(part), [Branch((), rivals)]])
            self._branches[schema] = self._product(factors)
        if (branches := self._branches[schema]) is None:
            schema.refuse("'$ref' leads back to it with no object or array in between")
        return branches

    def _product(self, factors: Iterable[list[Branch]]) -> list[Branch]:
        branches = [Branch((), ())]
        for factor in factors:
            joined: dict[Branch, None] = {}
            for a in branches:
                for b in factor:
                    parts, rivals = a.parts + b.parts, a.rivals + b.rivals
                    self.budget.spend(3 + len(parts) + len(rivals) // 4)
                    joined[Branch(tuple(dict.fromkeys(parts)), rivals)] = None
            branches = list(joined)
        return branches

    def _expression(self, schema: Subschema, pattern: str, lenient: bool = False) -> Expression:
        try:
            return _pattern.search(pattern, self.budget, lenient=lenient)
        except NoAutomaton:
            raise
        except ValueError as error:
            schema.refuse(str(error))

    def finds(self, schema: Subschema, pattern: str, text: str, lenient: bool = False) -> bool:
        self.budget.spend(1 + 2 * len(text))
        try:
            return self._dfa(schema, pattern, lenient).matches(text)
        except NoAutomaton:
            raise
        except ValueError:  # Lookaround and the like can still be checked on a given text.
            if (found := _pattern.backtracking_search(pattern, text, self.budget)) is None:
                raise
            return found

    def both(self, *expressions: Expression) -> Dfa:
        return intersect(expressions, self.budget)

    def member(self, parts: Location, name: str) -> Location:
        """The subschemas that apply to an object's property."""
        location: list[Subschema] = []
        for part in parts:
            self.budget.spend(2)
            rules = part.rules
            own = [rules["properties"][name]] if name in rules.get("properties", ()) else []
            patterns = rules.get("patternProperties", {}).items()
            own += [schema for pattern, schema in patterns if self.finds(part, pattern, name)]
            location += own or given([part], "additionalProperties")
        return tuple(location)

    def item(self, parts: Location, index: int) -> Location:
        """The subschemas that apply to an array's item."""
        self.budget.spend(2 * len(parts))
        location: list[Subschema] = []
        for part in parts:
            location += part.rules.get("prefixItems", [])[index : index + 1] or given(
                [part], "items"
            )
        return tuple(location)

    def admits(self, location: Location, value: Any, lenient: bool = False) -> bool:
        """Whether every validator accepts `value`; if `lenient`, whether some validator may."""
        return any(self.branch_admits(branch, value, lenient) for branch in self.branches(location))

    def branch_admits(self, branch: Branch, value: Any, lenient: bool = False) -> bool:
        return all(all(self._checks(part, value, lenient)) for part in branch.parts) and not any(
            self.admits((rival,), value, not lenient) for _, rival in branch.rivals
        )

    def _checks(self, part: Subschema, value: Any, lenient: bool) -> Iterator[bool]:
        self.budget.spend(6)
        rules, parts = part.rules, (part,)
        yield "enum" not in rules or self._key(value) in self._enum(part)
        yield kind_of(value) in types(parts)
        if type(value) in _COUNTED:
            least, most = counts(parts, _COUNTED[type(value)])
            yield least <= len(value) and (most is None or len(value) <= most)
        if is_number(value):
            yield rules.get("minimum", value) <= value <= rules.get("maximum", value)
            low = rules.get("exclusiveMinimum", -math.inf)
            yield low < value < rules.get("exclusiveMaximum", math.inf)
            yield "multipleOf" not in rules or not _exact(value) % _exact(rules["multipleOf"])
        elif isinstance(value, str):
            yield "pattern" not in rules or self.finds(part, rules["pattern"], value, lenient)
        elif isinstance(value, list):
            yield from (self.admits(self.item(parts, i), v, lenient) for i, v in enumerate(value))
        elif isinstance(value, dict):
            yield value.keys() >= set(rules.get("required", ()))
            for name, member in value.items():
                yield self.admits(given(parts, "propertyNames"), name, lenient)
                yield self.admits(self.member(parts, name), member, lenient)

    def _enum_keys(self, part: Subschema) -> set[Hashable]:
        return set(map(self._key, part.rules["enum"]))

    def _key(self, value: Any) -> Hashable:
        """Equal for equal JSON values: 1 is 1.0, but not true."""
        self.budget.spend()
        if isinstance(value, dict):
            return frozenset((name, self._key(member)) for name, member in value.items())
        if isinstance(value, list):
            return tuple(map(self._key, value))
        return kind_of(value), value


def given(parts: Sequence[Subschema], keyword: str) -> tuple[Any, ...]:
    return tuple(part.rules[keyword] for part in parts if keyword in part.rules)


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value)) or ("integer" if value == int(value) else "number")


def types(parts: Location) -> set[str]:
    """Those that all parts allow. Wherever "number" is among them, so is "integer"."""
    lists = given(parts, "type")
    return set(TYPES).intersection(*([*own, *["integer"] * ("number" in own)] for own in lists))


def counts(parts: Location, what: str) -> tuple[int, int | None]:
    return max(given(parts, f"min{what}"), default=0), min(given(parts, f"max{what}"), default=None)


def bounds(parts: Location, integer: bool) -> tuple[float, float]:
    """Inclusive, and infinite where there is none."""
    low = max(given(parts, "minimum") + given(parts, "exclusiveMinimum"), default=-math.inf)
    high = min(given(parts, "maximum") + given(parts, "exclusiveMaximum"), default=math.inf)
    above, below = low in given(parts, "exclusiveMinimum"), high in given(parts, "exclusiveMaximum")
    return (
        low if low == -math.inf else inclusive(low, above, integer, 1, high),
        high if high == math.inf else inclusive(high, below, integer, -1, low),
    )


def step(parts: Location, integer: bool) -> Fraction | None:
    """The least common multiple of every `multipleOf`, or None if there is none."""
    if not (steps := list(map(_exact, given(parts, "multipleOf")))):
        return None
    denominator = 1 if integer else math.gcd(*(step.denominator for step in steps))
    return Fraction(math.lcm(*(step.numerator for step in steps)), denominator)


def _exact(number: float) -> Fraction:
    return Fraction(repr(number))  # 0.1 means a tenth, not the float that is nearest to it.
