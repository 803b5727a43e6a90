"""Sessions' stored calibrations. The latest among the decoders served says which one a session is on."""

from collections.abc import Mapping

from app.store.database import Shelf
from cortexserve.errors import InputError
from models.emg.calibration.files import Fit, dump_calibration, load_calibration
from models.emg.decoder import Decoder


class Calibrations:
    """They are stored by weights, so a decoder may be renamed. A fit's report names its decoder of today."""

    def __init__(self, shelf: Shelf, decoders: Mapping[str, Decoder]) -> None:
        self._shelf, self._decoders, self.changes = shelf, decoders, shelf.changes
        self._by_weights = {decoder.fingerprint: decoder for decoder in reversed(list(decoders.values()))}

    async def get(self, session: str) -> Fit | None:
        fits = [await self._get(decoder, session) for decoder in self._by_weights.values()]
        return max(filter(None, fits), key=lambda fit: fit.made_at, default=None)

    async def put(self, session: str, fit: Fit) -> None:
        decoder = self._decoders[str(fit.report.decoder)]
        await self._shelf.put(decoder.fingerprint, session, dump_calibration(decoder, fit))
        # An imported calibration keeps its age, so another decoder's may stand in its way.
        for other in self._by_weights.values():
            if other.fingerprint != decoder.fingerprint and await self._outranks(other, session, fit):
                await self._shelf.delete(other.fingerprint, session)

    async def delete(self, session: str) -> bool:
        """Whether there was any."""
        return any([await self._shelf.delete(fingerprint, session) for fingerprint in self._by_weights])

    async def _get(self, decoder: Decoder, session: str) -> Fit | None:
        data = await self._shelf.get(decoder.fingerprint, session)
        if data is None:
            return None
        fit = load_calibration(decoder, data)
        # Two names may serve the same weights, as for two animals on `linear`.
        twin = self._decoders.get(str(fit.report.decoder), decoder)
        return fit.on(twin.name if twin.fingerprint == decoder.fingerprint else decoder.name)

    async def _outranks(self, decoder: Decoder, session: str, fit: Fit) -> bool:
        try:
            other = await self._get(decoder, session)
        except InputError:  # a damaged one must not block its own replacement
            return True
        return other is not None and other.made_at >= fit.made_at
