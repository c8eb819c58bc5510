"""Finds a workload by its name, its file or its module, and tells where in that file something went wrong."""

import ast
import functools
import importlib
import inspect
import os
import re
import sys
import traceback
import types
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from parity.console import short
from parity.errors import UsageError
from parity.workloads.interface import Recipe, Workload

_FRAMEWORKS = ("torch", "lightning", "accelerate", "torchmetrics", "transformers")
BUILT_IN = {
    "mrpc": "parity.workloads.mrpc:Mrpc",
    "polarity": "parity.workloads.polarity:Polarity",
    "kgt5": "parity.workloads.kgt5:Kgt5",
}
CHOICES = f"{', '.join(BUILT_IN)}, a workload's .py file, or package.module:name"
_FILE = re.compile(r"([^-].*\.py|.\.py)(?::(\w+))?", re.S)
_MODULE = re.compile(r"([^\W\d][\w.]*):([^\W\d]\w*)")


def is_reference(word: str) -> bool:
    """Whether a word can stand for a workload. A command, such as `python train.py`, cannot."""
    if file := _FILE.fullmatch(word):
        return not re.search("[ =]", word) or os.path.isfile(file[1])
    return word in BUILT_IN or bool(_MODULE.fullmatch(word))


def anchored(reference: str) -> str:
    """The same from any working directory, unless it is a module's."""
    return os.path.abspath(os.path.expanduser(reference)) if _FILE.fullmatch(reference) else reference


def name_of(reference: str) -> str:
    kind = load(reference)
    whole = f"{kind.__module__}:{kind.__name__}"
    return next((name for name, each in BUILT_IN.items() if each == whole), kind.__name__)


def _is_users(filename: str) -> bool:
    roots = (Path(__file__).parents[1], Path(os.__file__).parent)
    installed = any(Path(filename).is_relative_to(root) for root in roots) or "site-packages" in filename
    return not installed and os.path.isfile(filename)


def _defined_at(kind: type, member: str) -> str:
    try:
        if inspect.isfunction(function := getattr(kind, member, None)) and function is not vars(Workload).get(member):
            code = inspect.unwrap(function).__code__
            return f"{short(code.co_filename)}, line {code.co_firstlineno}"
        lines, first = inspect.getsourcelines(kind)
    except (OSError, TypeError):
        return kind.__module__
    starts = (rf"\s+{member}\s*[:=]", r"\s*class\b")
    offset = next((n for start in starts for n, line in enumerate(lines) if re.match(start, line)), 0)
    return f"{short(inspect.getfile(kind))}, line {first + offset}"


@contextmanager
def user_code(reference: str, member: str = "", kind: type | None = None) -> Iterator[None]:
    """Runs a user's code, or checks it. A failure names their innermost line, or else that of this member."""
    if reference in BUILT_IN:
        yield
        return
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        raise _blame(error, (kind or load(reference)), member) from None


def _blame(error: BaseException, kind: type | str, member: str = "") -> UsageError:
    own_file = getattr(sys.modules.get(getattr(kind, "__module__", "")), "__file__", None)
    frames = traceback.extract_tb(error.__traceback__)
    lines = [(each.filename, each.lineno) for each in frames if each.filename == own_file or _is_users(each.filename)]
    text = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and error.filename:
        lines, text = [(error.filename, error.lineno)], f"{type(error).__name__}: {error.msg}"
    if isinstance(error, SystemExit):
        text = 'it exits. Put code that parses arguments or trains under `if __name__ == "__main__":`.'
    if not lines:
        return UsageError(f"{kind if isinstance(kind, str) else _defined_at(kind, member)}: {text}")
    places = list(dict.fromkeys(f"{short(file)}, line {line}" for file, line in lines))
    return UsageError(f"{places[-1]}{f' (from {places[0]})' if len(places) > 1 else ''}: {text}")


@functools.cache
def _run_file(path: Path, source: bytes) -> types.ModuleType:
    """As Python runs a script, with its folder on the path. Its module has a name, so that workers can import it."""
    taken = path.stem in sys.modules and getattr(sys.modules[path.stem], "__file__", None) != str(path)
    module = types.ModuleType(
        f"{path.stem}_as_workload" if taken or path.stem in sys.stdlib_module_names else path.stem
    )
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path[:0] = [] if str(path.parent) in sys.path else [str(path.parent)]
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _may_hold_one(source: bytes, path: str) -> bool:
    """Told without running the file: a training script that is named by mistake would train, and write its files."""
    nodes = list(ast.walk(ast.parse(source, path)))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return any(isinstance(node, ast.ClassDef) for node in nodes) and "parity" in {
        name.split(".")[0] for name in imported
    }


def _import(reference: str) -> tuple[types.ModuleType, str | None]:
    file, module = _FILE.fullmatch(anchored(reference)), _MODULE.fullmatch(BUILT_IN.get(reference, reference))
    if file and not os.path.isfile(file[1]):
        raise UsageError(f"there is no workload file {short(file[1])}.")
    if not file and not module:
        raise UsageError(f"there is no workload {reference!r}. Give {CHOICES}.")
    try:
        with redirect_stdout(sys.stderr):
            if file:
                source = Path(file[1]).read_bytes()
                runs = file[2] or _may_hold_one(source, file[1])
                return _run_file(Path(file[1]), source) if runs else types.ModuleType("unread"), file[2]
            assert module
            sys.path += [] if reference in BUILT_IN or os.getcwd() in sys.path else [os.getcwd()]
            return importlib.import_module(module[1]), module[2]
    except (Exception, SystemExit) as error:
        raise _blame(error, reference) from None


def _is_plain(hint: Any) -> bool:
    if get_origin(hint) in (Union, types.UnionType, tuple):
        return all(each is ... or _is_plain(each) for each in get_args(hint))
    return hint in (bool, int, float, str, Path, type(None)) or get_origin(hint) is Literal


def _check(reference: str, kind: type[Workload]) -> None:
    with user_code(reference, kind=kind):
        hints = get_type_hints(kind)
        if missing := sorted(kind.__abstractmethods__):
            raise UsageError(f"{kind.__name__} must define {', '.join(missing)}.")
        declared = [name for name in inspect.get_annotations(kind) if _is_plain(hints[name])]
        if declared and "__dataclass_fields__" not in vars(kind):
            raise UsageError(f"{kind.__name__} needs @dataclass, for {declared[0]} to be an option.")
    with user_code(reference, "presets", kind):
        presets = kind.presets
        if not (isinstance(presets, dict) and presets and all(isinstance(each, dict) for each in presets.values())):
            raise UsageError('presets must map names to options, as in {"quick": {"epochs": 1}}.')
    for option in fields(kind):
        with user_code(reference, option.name, kind):
            if hasattr(Workload, option.name) or option.name in get_type_hints(Recipe):
                raise UsageError(f"the name {option.name} is Parity's own. Rename it, or set it in presets.")
            if option.default is MISSING or not _is_plain(hints[option.name]):
                raise UsageError(
                    f"the option {option.name} needs a default, and a type made of bool, int, float, str, Path, "
                    "Literal, tuple and None."
                )


def load(reference: str) -> type[Workload]:
    if missing := [name for name in _FRAMEWORKS if name not in sys.modules and not importlib.util.find_spec(name)]:
        raise UsageError(
            f"a workload needs {', '.join(missing)}, which this environment lacks. "
            "Install the whole of Parity, or give a command of your own."
        )
    module, name = _import(reference)
    found = {key: each for key, each in vars(module).items() if inspect.isclass(each) and issubclass(each, Workload)}
    if name is None:
        own = {each for each in found.values() if each.__module__ == module.__name__}
        own -= {base for each in own for base in each.__mro__[1:]}
        if len(own) > 1:
            raise UsageError(
                f"{reference} has several workloads. Name one, as in {reference}:{min(k.__name__ for k in own)}."
            )
        if not own:
            raise UsageError(
                f"{reference} defines no subclass of parity.Workload. A script goes in a command, as in "
                f"'python {reference}'. A class whose base comes from another file needs naming: {reference}:NAME."
            )
        name = next(key for key, each in found.items() if each in own)
    if name not in found:
        raise UsageError(f"{reference}: there is no subclass of parity.Workload called {name}.")
    _check(reference, found[name])
    return found[name]
