"""The default corpus: the running Python's own documentation and library, as bytes.

It is built in memory, so ranks that start together share no file to race for.
"""

import importlib
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from mamba2_megatron.data.corpus import Corpus, Part
from mamba2_megatron.data.tokenizer import BYTES, BYTES_END_TOKEN, load_tokenizer

BUILTIN_NAME = "python"
_HOLD_OUT_EVERY = 25
# Generated tables, tests, and packages that only some installations of a release have.
_LEFT_OUT = {
    *("encodings", "pydoc_data", "test", "tests"),
    *("distutils", "ensurepip", "idlelib", "lib2to3", "tkinter", "turtledemo", "venv"),
}


def builtin_corpora() -> tuple[Corpus, Corpus]:
    """The training corpus and the held-out one."""
    # Some help topics are one text under several names, which must not land on both sides.
    documents = list(dict.fromkeys([*_documentation(), *_library_source()]))
    held_out = documents[::_HOLD_OUT_EVERY]
    del documents[::_HOLD_OUT_EVERY]
    tokenizer = load_tokenizer(BYTES)
    return (
        Corpus(BUILTIN_NAME, [_BytesInMemory(documents)], tokenizer),
        Corpus(BUILTIN_NAME, [_BytesInMemory(held_out)], tokenizer),
    )


def _documentation() -> Iterator[bytes]:
    """The topics of `help()`, and docstrings of C code. The others come with their source."""
    for name in sorted(topics):
        yield topics[name].encode()
    modules = map(importlib.import_module, ("math", "itertools", "time"))
    for owner in (str, bytes, int, float, list, dict, set, *modules):
        members = [member for name, member in sorted(vars(owner).items()) if name[0] != "_"]
        yield "\n\n".join(member.__doc__ or "" for member in members if callable(member)).encode()


def _library_source() -> Iterator[bytes]:
    library = Path(sysconfig.get_path("stdlib"))
    for name in sorted(sys.stdlib_module_names - _LEFT_OUT):
        for path in [library / f"{name}.py", *sorted((library / name).rglob("*.py"))]:
            if path.is_file() and _LEFT_OUT.isdisjoint(path.relative_to(library).parts):
                yield path.read_bytes()


class _BytesInMemory(Part):
    def __init__(self, documents: list[bytes]) -> None:
        self._tokens = np.frombuffer(b"\0".join([*documents, b""]), np.uint8).astype(np.uint16)
        self._tokens[np.cumsum([len(document) + 1 for document in documents]) - 1] = BYTES_END_TOKEN
        self.token_count = len(self._tokens)
        self.document_count = len(documents)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._tokens[start:stop]
