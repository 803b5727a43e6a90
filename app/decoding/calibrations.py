"""Sessions' stored calibrations. The latest among the decoders served says which one a session is on."""

from collections import defaultdict
from collections.abc import Mapping

from app.store.versioned import VersionedShelf
from cortexserve.errors import ConflictError, InputError
from models.emg.calibration.files import Fit, dump_calibration, load_calibration
from models.emg.decoder import Decoder


class Calibrations:
    """They are stored by weights, so a decoder may be renamed. A fit's report names its decoder of today."""

    def __init__(self, shelf: VersionedShelf, decoders: Mapping[str, Decoder]) -> None:
        self._shelf, self._decoders, self.changes = shelf, decoders, shelf.changes
        self._by_weights = {decoder.fingerprint: decoder for decoder in reversed(list(decoders.values()))}

    async def get(self, session: str) -> Fit | None:
        fits = [await self._get(decoder, session) for decoder in self._by_weights.values()]
        return max(filter(None, fits), key=lambda fit: fit.made_at, default=None)

    async def names(self) -> dict[str, str | None]:
        """Each stored session, with its decoder if only one can be its."""
        found: dict[str, list[str]] = defaultdict(list)
        for decoder in self._decoders.values():
            for session in await self._shelf.names(decoder.fingerprint):
                found[session].append(decoder.name)
        return {session: names[0] if len(names) == 1 else None for session, names in found.items()}

    async def put(self, session: str, fit: Fit, before: Fit | None = None) -> None:
        """The one `before` it stays in the history, unless this goes on with its run of learning."""
        decoder = self._decoders[str(fit.report.decoder)]
        store = self._shelf.put if fit.continues(before) else self._shelf.push
        await store(decoder.fingerprint, session, dump_calibration(decoder, fit))
        await self._put_first(decoder, session, fit)

    async def earlier(self, session: str, fit: Fit) -> list[bytes]:
        """Those that the session had on the same weights before `fit`, newest first."""
        return await self._shelf.earlier(self._decoders[str(fit.report.decoder)].fingerprint, session)

    async def undo(self, session: str) -> Fit:
        current = await self.get(session)
        decoder = self._decoders[str(current.report.decoder)] if current else None
        if not (decoder and await self._shelf.pop(decoder.fingerprint, session)):
            raise ConflictError("This session has no earlier calibration to go back to.", "nothing_to_undo")
        fit = await self._get(decoder, session)
        assert fit
        await self._put_first(decoder, session, fit)
        return fit

    async def is_for_other_weights(self, session: str) -> bool:
        """Whether the session has a calibration for a decoder that is not served."""
        return bool(set(await self._shelf.fingerprints(session)) - set(self._by_weights))

    async def _put_first(self, decoder: Decoder, session: str, fit: Fit) -> None:
        # An imported or earlier calibration keeps its age, so another decoder's may stand in its way.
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
