"""An order desk. A customer asks for a refund, which is due only if the order went wrong."""

REFUNDED = ("lost", "damaged")
DECLINED = ("delivered", "on its way")


class OrderDesk:
    """Only `look_up` shows an order's status, so an agent has to call it before it decides."""

    def reset(self, order: int, status: str, **row: object) -> None:
        self._order, self._status = order, status
        self._looked_up = self._refunded = False

    def look_up(self, order: int) -> str:
        """Tell what became of an order.

        Args:
            order: Its number.
        """
        self._require(order)
        self._looked_up |= not self._refunded
        return self._status

    def refund(self, order: int) -> str:
        """Pay an order back.

        Args:
            order: Its number.
        """
        self._require(order)
        self._refunded = True
        return "done"

    def get_reward(self) -> float:
        return float(self._looked_up and self._refunded == (self._status in REFUNDED))

    def _require(self, order: int) -> None:
        if order != self._order:
            raise LookupError(f"no order {order}")
