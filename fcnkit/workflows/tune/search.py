"""The search over engines, precisions and image sizes, for each network that it is given."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from fcnkit.core.errors import FcnkitError
from fcnkit.core.sizes import GRID, Size
from fcnkit.core.spec import ModelSpec
from fcnkit.measure.drop import Drop, Overlaps, mean_iou
from fcnkit.runtime.engines.base import Engine, EngineOptions
from fcnkit.runtime.engines.choose import open_engine
from fcnkit.runtime.segmenter import Segmenter
from fcnkit.workflows.tune.budgets import Budget
from fcnkit.workflows.tune.candidates import Candidate, Form
from fcnkit.workflows.tune.trials import Evaluator, Settings, Trial, at_side

SIDE_STEP = 0.94  # at most, from one side to the next
LEAST_SIDE = 2 * GRID
FINALISTS = 4
SCREENING_ROUNDS = 2
FINAL_ROUNDS = 8

log = logging.getLogger("fcnkit")


class Search:
    """Nothing is measured twice, so one search can serve several budgets."""

    def __init__(
        self,
        original: Candidate,
        evaluator: Evaluator,
        engines: Sequence[type[Engine]],
        options: EngineOptions,
    ) -> None:
        """The plain export is tried now, on the engine that would run it."""
        self._evaluator, self._engines, self._options = evaluator, engines, options
        self._forms: dict[Settings, Form] = {}
        self._trials: dict[Settings, Trial] = {}
        self._overlaps: dict[Settings, Overlaps] = {}
        self._times: dict[Settings, float] = {}
        self._worthwhile: dict[str, list[Form]] = {}
        self._raced: set[Settings] = set()
        self._open: dict[Settings, Engine] = {}
        engine = open_engine(original.plain, "auto" if engines[1:] else engines[0].name, options)
        settings = Settings(original.name, engine.name, original.plain.spec.precision)
        self._open[settings] = engine
        self._trial(Form(original, settings, original.plain), None)

    @property
    def trials(self) -> list[Trial]:
        """The plain export first."""
        return list(self._trials.values())

    def explore(self, candidate: Candidate, budget: Budget, deadline: float) -> None:
        """Nothing starts after the deadline."""
        if time.monotonic() > deadline:
            return
        if candidate.name not in self._worthwhile:
            self._worthwhile[candidate.name] = self._worthwhile_forms(candidate, budget, deadline)
        for form in self._worthwhile[candidate.name]:
            self._shrink(form, budget, deadline)
        self.close()

    def side_for(self, milliseconds: float) -> int:
        """About where the original's fastest form so far takes that long."""
        plain = next(iter(self._forms.values()))
        form = self._worthwhile.get(plain.candidate.name, [plain])[0]
        sides = self._sides(form.model.spec)
        for side in (sides[0], sides[len(sides) // 2], sides[-1]):
            self._time(form, side)
        self.close()
        known = sorted(
            (each, settings.max_side or self._longest(form.model.spec))
            for settings, each in self._times.items()
            if replace(settings, max_side=None) == form.settings
        )
        times, longest = np.array(known).T
        return round(float(np.interp(milliseconds, times, longest)))

    def close(self) -> None:
        """Free the engines. They are opened again if need be."""
        while self._open:
            self._open.popitem()[1].close()

    def winner(self, budget: Budget) -> tuple[Trial, Form] | None:
        """It has been timed afresh, beside its rivals."""
        self.close()
        trials = self.trials
        while True:
            best, contenders = budget.best(trials), budget.contenders(trials)
            ahead = contenders[: contenders.index(best) + 1] if best in contenders else contenders
            if all(each.settings in self._raced for each in ahead):
                break
            self._race([each for each in contenders if each.settings not in self._raced])
        for trial in trials:
            trial.fits = budget.fits(trial)
        return (best, self._forms[best.settings]) if best else None

    def _worthwhile_forms(
        self, candidate: Candidate, budget: Budget, deadline: float
    ) -> list[Form]:
        """From the fastest, up to the first that is about as accurate as the plain file."""
        steps = candidate.forms(self._engines)
        forms = next(steps)
        plain = next(iter(self._forms.values()))  # its engine is known to run here
        same = (each for each in forms if each.settings.engine == plain.settings.engine)
        exact = self._overlaps[self._trial(next(same), None).settings]

        def is_faithful(form: Form) -> bool:
            found = self._overlaps[self._trial(form, None).settings]
            return budget.tolerates(Drop.between(exact, found))

        kept: dict[tuple[str, str | None], Form] = {}  # the fastest engine for each arithmetic
        for form in self._by_speed(forms):
            arithmetic = form.settings.precision, form.settings.run_precision
            if kept.setdefault(arithmetic, form) is form and is_faithful(form):
                break
        chosen = list(kept.values())
        is_lossy = chosen[0].settings.precision == "int8" != chosen[-1].settings.precision
        if is_lossy or all(form.settings.precision != "int8" for form in forms):
            while time.monotonic() < deadline and (step := next(steps, None)) is not None:
                if mended := list(filter(is_faithful, self._by_speed(step)[:1])):
                    return [*chosen[:-1], *mended, chosen[-1]]
        return chosen

    def _by_speed(self, forms: Sequence[Form]) -> list[Form]:
        """Those that open here."""
        rivals = {}
        for form in forms:
            try:
                rivals[form.settings] = Segmenter(self._engine(form))
            except FcnkitError as error:
                log.info("%s: left out, as %s", form.settings, error)
        if rivals:
            self._times |= self._evaluator.milliseconds(rivals, SCREENING_ROUNDS)
        opened = (form for form in forms if form.settings in rivals)
        return sorted(opened, key=lambda form: self._times[form.settings])

    def _shrink(self, form: Form, budget: Budget, deadline: float) -> None:
        """Until two sides in a row show no promise."""
        if time.monotonic() > deadline:
            return
        sides, misses = self._sides(form.model.spec), 0
        first = budget.first_side(len(sides), lambda place: self._time(form, sides[place]))
        tried: list[Trial] = []
        for side in sides[first:]:
            trial = self._trial(form, side)
            misses = 0 if budget.is_promising(trial, tried) else misses + 1
            tried.append(trial)
            if misses == 2 or time.monotonic() > deadline:
                return

    def _trial(self, form: Form, side: int | None) -> Trial:
        settings = replace(form.settings, max_side=side)
        if settings not in self._trials:
            milliseconds = self._time(form, side)
            found = self._evaluator.overlaps(at_side(self._engine(form), side))
            self._overlaps[settings], self._forms[settings] = found, form
            drop = Drop.between(next(iter(self._overlaps.values())), found)
            miou = float(mean_iou(found.sum(axis=0)))
            self._trials[settings] = Trial(settings, milliseconds, miou, drop)
            log.info("%s: %.1f ms, mIoU %.2f%%", settings, milliseconds, 100 * miou)
        return self._trials[settings]

    def _time(self, form: Form, side: int | None) -> float:
        settings = replace(form.settings, max_side=side)
        if settings not in self._times:
            rivals = {settings: at_side(self._engine(form), side)}
            self._times |= self._evaluator.milliseconds(rivals, SCREENING_ROUNDS)
        return self._times[settings]

    def _race(self, trials: Sequence[Trial]) -> None:
        """The first few and the plain export, each opened as a user would open its file."""
        finalists = {each.settings: each for each in (self.trials[0], *trials[:FINALISTS])}
        with ExitStack() as stack:
            rivals = {}
            for settings in finalists:
                model = self._forms[settings].at_side(settings.max_side)
                engine = open_engine(model, settings.engine, self._options)
                rivals[settings] = stack.enter_context(Segmenter(engine))
            found = self._evaluator.milliseconds(rivals, FINAL_ROUNDS)
        for settings, milliseconds in found.items():
            finalists[settings].milliseconds = milliseconds
        self._raced |= found.keys()

    def _engine(self, form: Form) -> Engine:
        if form.settings not in self._open:
            options = replace(self._options, precision=form.settings.run_precision)
            self._open[form.settings] = open_engine(form.model, form.settings.engine, options)
        return self._open[form.settings]

    def _longest(self, spec: ModelSpec) -> int:
        """The `max_side` that changes nothing."""
        scaling, frame = spec.scaling, self._evaluator.frame_size
        longest = scaling.usual_side if spec.scale and scaling.usual_side else max(frame)
        return min(longest, spec.max_side or longest)

    def _sides(self, spec: ModelSpec) -> list[int | None]:
        """None for the model's own; then the side that fills each padded size of a frame."""
        if spec.fixed_size:
            return [None]

        def padded(side: int) -> Size:
            return (
                spec.scaling._replace(max_side=side).run_size(self._evaluator.frame_size).padded()
            )

        sides = [self._longest(spec)]
        for side in range(sides[0] - 1, LEAST_SIDE - 1, -1):
            if padded(side) != padded(side + 1) and side <= SIDE_STEP * sides[-1]:
                sides.append(side)
        return [None, *sides[1:]]
