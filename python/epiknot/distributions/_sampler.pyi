from epiknot.frames import FloatArray

def invert(
    values: FloatArray,
    start: int,
    stop: int,
    stream: tuple[int, int, int] | None,
    family_index: int,
    mu: FloatArray,
    sigma: FloatArray,
    nu: FloatArray,
    lower: FloatArray,
    upper: FloatArray,
) -> None: ...
