"""The cache of built engines and of the builder's timings."""

from fcnkit.core.files import cache_folder
from fcnkit.runtime.engines.cache import Cache
from fcnkit.runtime.engines.tensorrt.files import ENGINE_FORMAT, BuiltEngine, Fingerprint

CACHE = Cache("", max_entries=32)


def cached_engine(fingerprint: Fingerprint) -> BuiltEngine | None:
    content = CACHE.read([ENGINE_FORMAT, fingerprint.to_dict()])
    if content is None:
        return None
    end = 8 + int.from_bytes(content[:8], "little")
    built = BuiltEngine.from_record(bytes(content[end:]), bytes(content[8:end]), cache_folder())
    return built if built.fingerprint == fingerprint else None


def cache_engine(built: BuiltEngine) -> None:
    record = built.record()
    content = len(record).to_bytes(8, "little") + record + built.plan
    CACHE.write([ENGINE_FORMAT, built.fingerprint.to_dict()], content)
