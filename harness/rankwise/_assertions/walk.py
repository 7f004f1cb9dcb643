"""Equality assertions that see through containers to tensors, sharded or not.

The verdicts are those of PyTorch's own ``TestCase.assertEqual``, so that a test keeps its meaning
when it changes its base class. That includes two lenient rules: anything compared with a ``bool``
is compared by truth, and a list compared with a tensor is first cast to the tensor's dtype.

A difference is a value that the walk yields, never an exception. So inputs that cannot be compared
raise through both assertions, and cannot be mistaken for "not equal".
"""

import cmath
import dataclasses
import sys
import unittest
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rankwise._assertions import kinds, shards

Message = str | Callable[[str], str] | None

_SHOWN_DIFFERENCES = 3
_SHOWN_CHARACTERS = 200
# Python floats often come out of float32 tensors, so they get that dtype's default tolerances.
_FLOAT_RTOL, _FLOAT_ATOL = 1.3e-6, 1e-5


def assert_equal(actual: object, expected: object, msg: Message = None, **options: Any) -> None:
    """Raise ``AssertionError``, naming the path to each difference, unless the values match.

    The options are the fields of `_Comparison`. A string ``msg`` is added to the generated
    message; a callable receives that message and returns its replacement.

    No collective is issued. For a ShardedTensor or a DTensor each rank judges the global metadata
    and the shards it holds, so every rank has to make the call for all values to be checked.
    """
    __tracebackhide__ = True
    if not options and _identical(actual, expected):
        return
    if differences := _Comparison(**options).run(actual, expected):
        lines = [str(difference) for difference in differences[:_SHOWN_DIFFERENCES]]
        if len(differences) > _SHOWN_DIFFERENCES:
            lines.append(f"... and {len(differences) - _SHOWN_DIFFERENCES} more")
        raise AssertionError(_with_message("\n".join(lines), msg))


def assert_not_equal(actual: object, expected: object, msg: Message = None, **options: Any) -> None:
    """Raise ``AssertionError`` if `assert_equal` would pass on this rank with the same options."""
    __tracebackhide__ = True
    if not _Comparison(**options).run(actual, expected):
        generated = f"Expected a difference, but {_show(actual)} equals {_show(expected)}"
        raise AssertionError(_with_message(generated, msg))


class _Mismatch(NamedTuple):
    path: str
    detail: str

    def __str__(self) -> str:
        return f"At actual{self.path}: {self.detail}" if self.path else self.detail


_Found = Iterator[_Mismatch]


@dataclasses.dataclass(frozen=True)
class _Comparison:
    """PyTorch's options. Give both tolerances, or neither for the dtype's defaults."""

    rtol: float | None = None
    atol: float | None = None
    equal_nan: bool = True
    exact_dtype: bool = True
    exact_device: bool = False
    exact_layout: bool = False
    exact_stride: bool = False
    exact_is_coalesced: bool = False

    def __post_init__(self) -> None:
        given = f"got rtol={self.rtol}, atol={self.atol}"
        if (self.rtol is None) != (self.atol is None):
            raise ValueError(f"Give both rtol and atol, or neither; {given}")
        if not all(bound is None or bound >= 0 for bound in (self.rtol, self.atol)):
            raise ValueError(f"Tolerances must be zero or more; {given}")

    def run(self, actual: Any, expected: Any) -> list[_Mismatch]:
        # The walk goes on past the first difference, so that misuse further in still raises.
        return list(
            self.values(kinds.cast_like(actual, expected), kinds.cast_like(expected, actual), "")
        )

    def values(self, actual: Any, expected: Any, path: str) -> _Found:
        pair = actual, expected
        if actual is None or expected is None:
            if actual is not expected:
                yield _Mismatch(path, f"{_show(actual)} != {_show(expected)}")
            return
        if any(map(kinds.is_dtensor, pair)):
            yield from self.dtensors(actual, expected, path)
            return
        if any(map(kinds.is_sharded, pair)):
            yield from self.sharded(actual, expected, path)
            return

        pair = actual, expected = kinds.unpack(actual), kinds.unpack(expected)
        if all(map(kinds.is_tensor_like, pair)):
            yield from self.tensors(actual, expected, path)
        elif all(kinds.is_number(value) or kinds.is_tensor_like(value) for value in pair):
            items = kinds.item(actual, path), kinds.item(expected, path)
            if any(map(kinds.is_bool, pair)):
                if bool(items[0]) != bool(items[1]):
                    yield _Mismatch(path, f"{items[0]} != {items[1]}")
            else:
                yield from self.numbers(*items, path)
        elif all(isinstance(value, bytes) for value in pair):
            yield from _objects(actual, expected, path)
        elif all(
            kinds.is_sequence(value) or (kinds.is_tensor_like(value) and value.ndim)
            for value in pair
        ):
            yield from self.sequences(actual, expected, path)
        elif all(map(kinds.is_mapping, pair)):
            yield from self.mappings(actual, expected, path)
        elif (
            type(actual) is type(expected)
            and kinds.fields(actual)
            and any(map(kinds.holds_tensor, pair))
        ):
            for name in kinds.fields(actual):
                yield from self.values(
                    getattr(actual, name), getattr(expected, name), f"{path}.{name}"
                )
        else:
            yield from _objects(actual, expected, path)

    def sequences(self, actual: Any, expected: Any, path: str) -> _Found:
        if len(actual) != len(expected):
            lengths = f"{len(actual)} != {len(expected)}"
            yield _Mismatch(path, f"Lengths differ, {lengths}: {_show(actual)}, {_show(expected)}")
            return
        for index in range(len(actual)):
            yield from self.values(actual[index], expected[index], f"{path}[{index}]")

    def mappings(self, actual: Any, expected: Any, path: str) -> _Found:
        # ScriptDict has keys() but none of the set operations on them.
        have, want = dict.fromkeys(actual.keys()), dict.fromkeys(expected.keys())
        if have.keys() != want.keys():
            missing = [key for key in want if key not in have]
            extra = [key for key in have if key not in want]
            yield _Mismatch(path, f"Keys differ: missing {missing}, unexpected {extra}")
            return
        for key in have:
            yield from self.values(actual[key], expected[key], f"{path}[{key!r}]")

    def numbers(self, actual: Any, expected: Any, path: str) -> _Found:
        if actual == expected:
            return
        if self.equal_nan and actual != actual and expected != expected:
            return
        if self.rtol is not None and self.atol is not None:
            rtol, atol = self.rtol, self.atol
        elif isinstance(actual, int) and isinstance(expected, int):
            yield _Mismatch(path, f"{actual} != {expected}")
            return
        else:
            rtol, atol = _FLOAT_RTOL, _FLOAT_ATOL
        gap, allowed = abs(actual - expected), atol + rtol * abs(expected)
        if not (cmath.isfinite(gap) and gap <= allowed):
            yield _Mismatch(path, f"{actual} != {expected} (off by {gap}, {allowed:g} allowed)")

    def tensors(self, actual: Any, expected: Any, path: str) -> _Found:
        import torch

        actual, expected = kinds.as_tensor(actual), kinds.as_tensor(expected)
        eight_bit = actual.dtype.is_floating_point and actual.dtype.itemsize == 1
        if eight_bit and (self.rtol or self.atol):
            # assert_close refuses this too, but with the exception that means "not equal".
            raise ValueError(f"{actual.dtype} is compared bit for bit: rtol and atol must be 0")
        if _identical(actual, expected):
            return
        try:
            torch.testing.assert_close(
                actual,
                expected,
                rtol=self.rtol,
                atol=self.atol,
                equal_nan=self.equal_nan,
                check_dtype=self.exact_dtype,
                check_device=self.exact_device,
                check_layout=self.exact_layout,
                check_stride=self.exact_stride,
            )
        except AssertionError as error:
            yield _Mismatch(path, str(error))
        if self.exact_is_coalesced and actual.is_sparse and expected.is_sparse:
            yield from _objects(
                actual.is_coalesced(), expected.is_coalesced(), f"{path}.is_coalesced()"
            )

    def dtensors(self, actual: Any, expected: Any, path: str) -> _Found:
        if not (kinds.is_dtensor(actual) and kinds.is_dtensor(expected)):
            raise TypeError(
                f"actual{path}: a DTensor compares only with a DTensor. "
                "Pass its full_tensor() or its to_local(), whichever is meant."
            )
        for name in ("shape", "placements", "device_mesh"):
            yield from _objects(getattr(actual, name), getattr(expected, name), f"{path}.{name}")
        yield from self.values(actual.to_local(), expected.to_local(), f"{path}.to_local()")

    def sharded(self, actual: Any, expected: Any, path: str) -> _Found:
        if not (kinds.is_tensor_like(actual) and kinds.is_tensor_like(expected)):
            raise TypeError(
                f"actual{path}: a ShardedTensor compares only with a tensor or a ShardedTensor, "
                f"got {type(actual).__name__} and {type(expected).__name__}"
            )
        left, right = (shards.Pieces(kinds.as_tensor(value)) for value in (actual, expected))
        found = list(_objects(left.size, right.size, f"{path}.size()"))
        if self.exact_dtype:
            found += _objects(left.dtype, right.dtype, f"{path}.dtype")
        if left.is_sharded and right.is_sharded:
            layouts = (side.layout(devices=self.exact_device) for side in (left, right))
            found += _objects(next(layouts), next(layouts), f"{path}.metadata()")
        yield from found
        if not found:
            for box in (left if left.is_sharded else right).local:
                yield from self.tensors(left.part(box), right.part(box), f"{path}{box}")


def _objects(actual: object, expected: object, path: str) -> _Found:
    if actual == expected:
        return
    detail = f"{_show(actual)} != {_show(expected)}"
    if isinstance(actual, str | set | frozenset | list):
        try:
            unittest.TestCase().assertEqual(actual, expected)
        except AssertionError as error:
            detail = str(error)  # It has a diff.
    yield _Mismatch(path, detail)


def _identical(actual: Any, expected: Any) -> bool:
    """Whether two ordinary tensors agree under the strictest options.

    Worth asking first: ``assert_close`` imports DTensor, which costs a fresh rank about a second.
    """
    if (torch := sys.modules.get("torch")) is None:
        return False
    traits = [
        (tensor.dtype, tensor.device, tensor.shape, tensor.stride())
        for tensor in (actual, expected)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
    ]
    try:
        return len(traits) == 2 and traits[0] == traits[1] and torch.equal(actual, expected)
    except RuntimeError:  # torch.equal has no kernel for some dtypes.
        return False


def _show(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def _with_message(generated: str, msg: Message) -> str:
    if callable(msg):
        return msg(generated)
    return generated if msg is None else f"{generated}\n{msg}"
