"""The exceptions and warnings. Each message names the cause and the way out."""

import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral
from typing import Literal, Self

Category = Literal["positivity", "weights", "calibration", "bias", "instrument", "data", "interval"]


class CausalGraphError(Exception):
    """The base of every error that this package raises on purpose.

    >>> issubclass(cg.DataError, cg.CausalGraphError)
    True
    """


class GraphError(CausalGraphError):
    """A graph that cannot be read, holds a cycle, or lacks a node that was named.

    >>> cg.Graph("a -> b -> a")
    Traceback (most recent call last):
    causalgraph.errors.GraphError: ...a -> b -> a...
    """


class NotIdentifiable(CausalGraphError):
    """The graph allows no estimate of the effect, or a given adjustment set is invalid.

    >>> cg.identify(cg.Graph("t -> y; t <-> y"), "t", "y")
    Traceback (most recent call last):
    causalgraph.errors.NotIdentifiable: ...t <-> y...
    """


class DataError(CausalGraphError):
    """Data that cannot be read, or that lack what the study needs.

    >>> cg.estimate(cg.identify(cg.Graph("t -> y"), "t", "y"), pd.DataFrame({"t": [0, 1]}))
    Traceback (most recent call last):
    causalgraph.errors.DataError: The data have no column 'y'...
    """

    blank: tuple[str, ...] = ()  # the columns with missing values, if those are the cause


class OverlapError(CausalGraphError):
    """The groups differ too much to be compared for this target.

    >>> data = pd.DataFrame({"x": range(40), "t": np.arange(40) > 19, "y": range(40)})
    >>> cg.estimate(cg.identify(cg.Graph("x -> {t y}; t -> y"), "t", "y"), data)
    Traceback (most recent call last):
    causalgraph.errors.OverlapError: ...separated most by x...
    """


class MethodError(CausalGraphError):
    """Options that make no sense together, or a fit that did not converge.

    >>> cg.Weighting(trim=0.9)
    Traceback (most recent call last):
    causalgraph.errors.MethodError: trim must be 'optimal', or a number below 0.5...
    """


class CausalGraphWarning(UserWarning):
    """A result stands, with a caveat that its `caveats` repeat.

    >>> issubclass(cg.CausalGraphWarning, UserWarning)
    True
    """


class OverlapWarning(CausalGraphWarning):
    """Some rows have almost no counterpart in the other group.

    >>> issubclass(cg.OverlapWarning, cg.CausalGraphWarning)
    True
    """


class Message(str):
    """Text for whoever runs the study, with the `prose` that a report prints in its place.

    The prose names no keyword, class or row of the data. If it is empty, the report says nothing.
    """

    prose: str

    def __new__(cls, text: str, prose: str | None = None) -> Self:
        """The text with its prose, which by default is that of `text`."""
        message = super().__new__(cls, text)
        message.prose = in_prose(text) if prose is None else prose
        return message


def in_prose(text: str) -> str:
    """What a report prints for a text."""
    return text.prose if isinstance(text, Message) else text


def advised(finding: str, advice: str) -> Message:
    """A finding, followed by advice that only whoever runs the study can act on.

    >>> text = advised("Overlap is thin", "; pass trim=0.05.")
    >>> text, text.prose
    ('Overlap is thin; pass trim=0.05.', 'Overlap is thin.')
    """
    return Message(finding + advice, in_prose(finding).removesuffix(".") + ".")


def prefixed(start: str, text: str) -> Message:
    """The text and its prose, each after the same start."""
    return Message(start + text, in_prose(text) and start + in_prose(text))


class Caveat(Message):
    """A sentence that qualifies a result, with a `category` for programs to act on.

    >>> Caveat("Overlap is thin.", "positivity").within("Among men").category
    'positivity'
    """

    category: Category

    def __new__(cls, text: str, category: Category = "data") -> Self:
        """The text with its category."""
        caveat = super().__new__(cls, text)
        caveat.category = category
        return caveat

    def within(self, place: str) -> "Caveat":
        """The same caveat, said of a part of a result."""
        return Caveat(prefixed(f"{place}: ", self), self.category)


def warn_of(caveats: Iterable[Caveat]) -> None:
    """Raise each caveat as a warning, at the line that called the public function."""
    for caveat in caveats:
        kind = OverlapWarning if caveat.category == "positivity" else CausalGraphWarning
        warnings.warn(str(caveat), kind, stacklevel=3)


def suggestion(name: object, known: Iterable[object]) -> str:
    """A sentence, with a leading space, that offers the nearest known name; or nothing.

    >>> suggestion("incom", ["age", "Income"])
    " Did you mean 'Income'?"
    """
    by_folded = {str(each).casefold(): each for each in known}
    nearest = get_close_matches(str(name).casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def listing(names: Iterable[object], most: int = 8) -> str:
    """Names as a phrase for a message, cut short after `most`.

    >>> listing(["a", "b", "c"]), listing("abcd", most=2)
    ('a, b and c', 'a, b and 2 more')
    """
    words = [str(name) for name in names]
    if len(words) > most + 1:
        words[most:] = [f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Raise unless the option is one of its choices."""
    if not isinstance(value, str):
        raise MethodError(
            f"{name} must be one of {listing(map(repr, choices), 20)}, not a "
            f"{type(value).__name__}."
        )
    if value not in choices:
        raise MethodError(
            f"{name}={value!r} is not known.{suggestion(value, choices)} "
            f"The choices are {listing(map(repr, choices), 20)}."
        )


def require_whole(name: str, value: object, least: int) -> None:
    """Raise unless the option is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise MethodError(f"{name} must be a whole number from {least} up, not {value!r}.")
