"""Feedback in the service: it is scored at once, and its lessons are learned by a worker."""

import asyncio
import logging
from functools import partial

import numpy as np

from app.decoding import bulk
from app.decoding.served import Served
from app.decoding.sessions import Sessions
from app.http.errors import counted
from cortexserve.errors import ConflictError
from cortexserve.wire.decoding import FeedbackReport, Problem
from models.emg.calibration.files import Fit
from models.emg.calibration.learning import Lesson

logger = logging.getLogger(__name__)


async def take_feedback(
    sessions: Sessions, name: str, start: int, emg: np.ndarray, muscles: list[str] | None, learn: bool
) -> FeedbackReport:
    """It takes no turn with the session's bins, so neither waits for the other."""
    served = sessions.here.get(name) or await sessions.require(name)
    session = served.session
    bins = session.hear(start, emg, muscles, learn)
    assert session.heard
    idle = served.learning is None or served.learning.done()
    if idle and session.fit and (lesson := session.heard.lesson()):
        served.learning = asyncio.create_task(_learn(sessions, served, session.fit, lesson))
        if lesson.patience_s:
            report = session.feedback_report(bins)
            await asyncio.wait([served.learning], timeout=lesson.patience_s)
            if session.heard is None:  # it has been reset meanwhile
                return report
    return session.feedback_report(bins)


async def _learn(sessions: Sessions, served: Served, base: Fit, lesson: Lesson) -> None:
    """Like any calibration, a lesson is stored before it takes effect, so a restart loses none."""
    try:
        fit = await sessions.recalibrate(served.name, None, partial(_teach, sessions, base, lesson))
        problems = fit.report.problems
    except Exception as error:
        refusal = counted(error)
        problems = [Problem(refusal.code, refusal.detail)]
    if heard := served.session.heard:
        heard.problems = problems


async def _teach(sessions: Sessions, base: Fit, lesson: Lesson, decoder: str, stored: Fit | None) -> Fit:
    if stored is None or stored.made_at != base.made_at:
        raise ConflictError("The calibration changed, so its last feedback was not learned.", "recalibrated")
    return await sessions.workers.run(bulk.learn_lesson, decoder, stored, lesson)
