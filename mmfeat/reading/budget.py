class Budget:
    def __init__(self, limit: int) -> None:
        self._left = limit

    def spend(self, work: int) -> bool:
        self._left -= work
        return self._left < 0
