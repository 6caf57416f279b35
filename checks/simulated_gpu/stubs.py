"""Shared libraries whose every function passes its name and its arguments to one Python call."""

import atexit
import ctypes
import subprocess
import tempfile
from pathlib import Path

WORDS = 12  # the most that any function takes; all are integers, pointers, or structures of them
_HOOK = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
_PARAMETERS = ", ".join(f"long a{place}" for place in range(WORDS))
_PRELUDE = f"""
static long (*hook)(const char*, long*);
void set_hook(void* function) {{ hook = function; }}
#define STUB(name) long name({_PARAMETERS}) {{ \\
  long words[] = {{ {_PARAMETERS.replace("long ", "")} }}; \\
  return hook ? hook(#name, words) : 0; }}
"""

device = None  # that answers the calls


@_HOOK
def _hook(name, words):
    return device.answer(name.decode(), words[:WORDS]) if device else 0


def load_c(source, *flags, versions=None):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "code.c").write_text(source)
        if versions:
            (folder / "versions").write_text(versions)
            flags = (*flags, "-Wl,--version-script=versions")
        command = ["cc", "-w", "-shared", "-fPIC", "code.c", "-o", "code.so", *flags]
        subprocess.run(command, cwd=folder, check=True)
        return ctypes.CDLL(str(folder / "code.so"))


def load_stub(soname, functions):
    """Whatever asks for a library of this name from now on gets the stub."""
    source = _PRELUDE + "".join(f"STUB({name})\n" for name in sorted(functions))
    library = load_c(source, f"-Wl,-soname,{soname}", versions=f"{soname} {{ global: *; }};")
    library.set_hook(_hook)
    atexit.register(library.set_hook, None)  # libraries still make calls after Python has gone
    return library
