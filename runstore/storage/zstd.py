"""Unpacking zstd frames, whose stated size may be a lie."""


def unzstd(frame: memoryview, length: int) -> bytes | None:
    """Unpack a zstd frame. Returns None if it is damaged, or claims another length."""
    import zstandard

    try:
        if zstandard.frame_content_size(frame) == length:
            return zstandard.ZstdDecompressor().decompress(frame)
    except zstandard.ZstdError:
        pass
    return None
