"""Host-side rounding. Triton's own versions cost microseconds a call, which a launch feels."""


def cdiv(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return cdiv(value, step) * step


def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()
