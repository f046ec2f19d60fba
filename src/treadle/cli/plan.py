"""`treadle plan`."""


def plan() -> None:
    raise NotImplementedError
