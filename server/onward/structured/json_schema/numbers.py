"""What a schema's keywords ask of a number."""

import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

from onward.structured.json_schema.document import (
    Schema,
    SchemaDocument,
    UnenforceableError,
    compile_fault,
)

_LARGEST = 9 * 10**18
"""llguidance keeps a bound as a float, and its whole part in 64 bits."""
_MAX_STEP = 1 << 20
"""For its digits. llguidance takes memory for each remainder, when it makes the first mask."""
_DIGITS = 15
"""As many as a float always keeps."""


def exact(number: float) -> Fraction:
    """The number as it was written: 0.1 is a tenth."""
    return Fraction(str(number))


class Interval:
    def __init__(self, document: SchemaDocument, parts: Sequence[Schema]) -> None:
        self.lows = _bounds(document, parts, "minimum", "exclusiveMinimum")
        self.highs = _bounds(document, parts, "maximum", "exclusiveMaximum")
        """Each with whether it is exclusive."""
        self.step: Fraction | None = None
        self._document, self._stepped = document, {}
        for part in parts:
            if (step := document.get(part, "multipleOf", int | float)) is not None:
                if not 0 < step < math.inf:
                    raise document.error(part, "multipleOf", "is not positive")
                self.step, self._stepped = _common_multiple(self.step, exact(step)), part

    def __contains__(self, number: Fraction) -> bool:
        return (
            all(number > low or (number == low and not bare) for low, bare in self.lows)
            and all(number < high or (number == high and not bare) for high, bare in self.highs)
            and not (self.step and number % self.step)
        )

    def is_empty(self, integer: bool) -> bool:
        if not (self.lows and self.highs):
            return False
        low, high = max(self.lows)[0], min(self.highs)[0]
        step = _common_multiple(self.step, Fraction(1)) if integer else self.step
        first = math.ceil(low / step) * step if step else (low + high) / 2
        return first not in self and not (step and first + step in self)

    def schemas(self, integer: bool) -> list[Schema]:
        """Only with inclusive bounds, since llguidance lets some exclusive ones through."""
        schema: Schema = {"type": "integer" if integer else "number"}
        low = max((_inward(*bound, integer) for bound in self.lows), default=None)
        high = min((-_inward(-b, bare, integer) for b, bare in self.highs), default=None)
        bounds = {"minimum": low, "maximum": high}
        schema |= {name: plain_number(bound) for name, bound in bounds.items() if bound is not None}
        if self.step:
            schema["multipleOf"] = self._usable(self.step, integer)
        fault = compile_fault(schema) if len(schema) > 1 else ""
        # It also lacks 0.9 below a maximum of 0.99.
        shorter = {
            Fraction(int(bound * 10**places), 10**places)
            for bound in (low, high)
            for places in range(1, _DIGITS)
            if bound is not None and bound.denominator > 1
        }
        values = [float(n) for n in sorted(shorter) if n in self and n.denominator > 1]
        return [schema] * (not fault) + [{"enum": values}] * bool(values)

    def _usable(self, step: Fraction, integer: bool) -> float:
        """llguidance misreads some steps, such as 0.07, but can take a multiple of them."""
        step = _common_multiple(step, Fraction(1)) if integer else step
        for factor in (1, 2, 5, 10, 100, 1000, step.denominator):
            multiple = plain_number(step * factor)
            digits = Decimal(str(multiple)).as_tuple().digits
            is_cheap = int("".join(map(str, digits))) <= _MAX_STEP or sum(digits) == 1
            if is_cheap and not compile_fault({"type": "number", "multipleOf": multiple}):
                return multiple
        place = self._document.place(self._stepped, "multipleOf")
        raise UnenforceableError(f"{place} has too many digits to enforce")


def _bounds(
    document: SchemaDocument, parts: Sequence[Schema], inclusive: str, exclusive: str
) -> list[tuple[Fraction, bool]]:
    bounds = []
    for part in parts:
        for keyword in part.keys() & {inclusive, exclusive}:
            bound = document.get(part, keyword, int | float)
            if bound is not None and not isinstance(bound, bool):
                if not -math.inf < bound < math.inf:
                    raise document.error(part, keyword, "is not finite")
                # In draft 4, one keyword says whether the other is exclusive.
                bounds.append((exact(bound), keyword == exclusive or part.get(exclusive) is True))
    return bounds


def _inward(low: Fraction, exclusive: bool, integer: bool) -> Fraction:
    """The nearest inclusive lower bound that a float holds exactly."""
    if low < -_LARGEST:
        return Fraction(-_LARGEST)
    unit = Fraction(10) ** (len(str(abs(int(low)))) - _DIGITS)
    if integer or (low.denominator == 1 and not exclusive):
        unit = Fraction(1) if abs(low) < 2**53 else unit
    return (math.floor(low / unit) + 1 if exclusive else math.ceil(low / unit)) * unit


def _common_multiple(a: Fraction | None, b: Fraction) -> Fraction:
    a = a or b
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))


def plain_number(number: Fraction) -> float:
    return int(number) if number.denominator == 1 else float(number)
