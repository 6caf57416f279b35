"""Reading `.safetensors` and `torch.save` files without running their code, and writing them."""

import io
import pickle
import pickletools
import re
import struct
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from fcnkit.core.errors import ModelError
from fcnkit.core.files import PathLike, write_bytes

MAX_STAND_INS = 300  # a checkpoint with its whole training setup needs a few dozen
_OLD_FORMAT_PICKLES = 4  # a magic number, a version, the system, and the content


class Placeholder(list[Any]):
    """Stands in for a pickled object. It only keeps the object's arguments and state, as data."""

    __hash__ = object.__hash__  # type: ignore[assignment]  # it may be a dict's key

    def __init__(self, *arguments: object) -> None:
        super().__init__(arguments)

    def __setstate__(self, state: object) -> None:
        self.append(state)


class _PlainDict:
    """Stands in for a subclass of dict. PyTorch's loader puts items only into the plain kinds."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def read_tensors(path: Path) -> Any:
    """The tensors and plain data in a file, with a `Placeholder` for any other object."""
    if not path.is_file():
        raise ModelError(f"{path} does not exist or is not a file; check the path")
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of old pickle protocols and TorchScript
            return _unpickle(path)
    except Exception as error:  # unpickling damaged bytes can raise nearly anything
        if named := re.search(r"GLOBAL ([\w.]+)|((?i:TorchScript))", str(error)):
            raise holds_code(path, named[1] or named[2]) from error
        raise ModelError(
            f"cannot read {path} ({type(error).__name__}): it is cut short, is no PyTorch file, "
            "or was saved with another pickle_protocol than 2; copy or save it again"
        ) from error


def holds_code(path: Path, name: str) -> ModelError:
    return ModelError(
        f"{path} holds code ({name}), as a whole pickled module does, and fcnkit runs none from a "
        "file. If you trust it, save its weights alone:\n"
        f"  model = torch.load({str(path)!r}, weights_only=False)\n"
        "  torch.save(model.state_dict(), 'weights.pt')  # of a dict, save its weights' entry"
    )


def _unpickle(path: Path) -> Any:
    """PyTorch's restricted loader, given a stand-in for each class or function that it refuses.

    Nothing that the file names is imported or called. The loader's errors are the only way to learn
    the names in an old file, and which classes are dicts.
    """
    old = None if zipfile.is_zipfile(path) else _old_format_rewritten(path)
    names = [] if old else torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: dict[str, Any] = {
        "fcnkit.module_class": lambda _, module_class, *source: module_class
    }
    while True:
        stand_ins |= {name: type(name, (Placeholder,), {}) for name in names}
        try:
            with torch.serialization.safe_globals(
                [(each, name) for name, each in stand_ins.items()]
            ):
                # Latin-1 decodes any of Python 2's strings, such as the bytes of a NumPy value.
                return torch.load(
                    io.BytesIO(old) if old else path, "cpu", weights_only=True, encoding="latin1"
                )
        except pickle.UnpicklingError as error:
            refused = re.search(r"Unsupported global: GLOBAL ([\w.]+)", str(error))
            is_dict = re.search(rf"SETITEMS? .*<class '{__name__}\.([\w.]+)'>", str(error))
            if len(stand_ins) > MAX_STAND_INS:
                raise
            if is_dict:
                names, stand_ins[is_dict[1]] = [], _PlainDict
            elif refused and refused[1] not in stand_ins:
                names = [refused[1], f"builtins.{refused[1]}"]  # the message leaves that part out
            else:
                raise


def _old_format_rewritten(path: Path) -> bytes:
    """A file from before PyTorch 1.6, without the two things that the restricted loader lacks.

    Python 2's long strings become text. A module's class, which is stored as a persistent id with
    its source code, becomes a call to `fcnkit.module_class`.
    """
    parts: list[bytes] = []
    mark, names_a_class = 0, False
    with open(path, "rb") as file, open(path, "rb") as raw:
        opcodes = (each for _ in range(_OLD_FORMAT_PICKLES) for each in pickletools.genops(file))
        for opcode, argument, _ in opcodes:
            part = raw.read(file.tell() - raw.tell())
            if opcode.name == "BINSTRING":
                text = str(argument).encode()
                part = pickle.BINUNICODE + struct.pack("<I", len(text)) + text
            elif opcode.name == "MARK":
                mark, names_a_class = len(parts), False
            elif opcode.name == "GLOBAL":
                names_a_class = not str(argument).endswith("Storage")
            elif opcode.name == "BINPERSID" and names_a_class:
                parts[mark] = pickle.GLOBAL + b"fcnkit\nmodule_class\n" + pickle.MARK
                part = pickle.REDUCE
            parts.append(part)
        return b"".join([*parts, raw.read()])


def write_tensors(stored: dict[str, Any], path: PathLike, kind: str = "") -> None:
    buffer = io.BytesIO()  # torch.save would report a full disk as an obscure RuntimeError
    torch.save(stored, buffer)
    write_bytes(path, buffer.getvalue(), kind)
