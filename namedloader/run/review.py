"""Shows what a worker has noticed, and decides whether that ends in an error."""

from __future__ import annotations

from ..collate.context import CollateError
from ..errors import add_note, release_frames
from ..notices import warn
from ..plan.loader_plan import Plan
from ..sources.samples import Skipped
from ..sources.status import shown
from ..state.lane_position import Lanes
from ..state.position import Position
from ..workers.delivery import Delivery, Findings
from .history import History
from .stats import Stats


class Review:
    """Judges the deliveries of one epoch. Judging one twice does no harm."""

    def __init__(self, plan: Plan, history: History, stats: Stats, skipped: int) -> None:
        self._plan, self._history, self._stats = plan, history, stats
        self._skipped_before_resume = skipped
        self._streams: dict[int, int] = {}  # By a fingerprint, the first worker that has had it.

    def show_warnings(self, delivery: Delivery) -> None:
        for key, text in (delivery.warnings or {}).items():
            self._history.warn_once(key, text)

    def _compare(self, delivery: Delivery, findings: Findings) -> None:
        for order in findings.orders:
            if (conflict := self._history.orders.conflict(order)) and delivery.error is None:
                delivery.fail(CollateError(f"{order.field}: {conflict}"))
        if findings.stream is not None:
            other = self._streams.setdefault(findings.stream, delivery.worker)
            if other != delivery.worker:
                error = RuntimeError(
                    f"the stream gives workers {other} and {delivery.worker} the same samples, so "
                    "each sample would come several times. Split the stream by "
                    "torch.utils.data.get_worker_info() in __iter__, or use at most one worker."
                )
                delivery.fail(error)

    def judge(self, delivery: Delivery, position: Position) -> None:
        self.show_warnings(delivery)
        if delivery.findings is not None:
            self._compare(delivery, delivery.findings)
        has_broken = delivery.lane is not None and bool(delivery.lane.broken)
        if has_broken and position.lanes is not None:
            self._judge_broken(delivery, position.lanes)
        # Once every sample is known to be bad, each counts again, or an endless loop would hang.
        if delivery.skipped and len(position.bad_indices) < self._plan.source.repeated_samples:
            news = {each.index: each for each in delivery.skipped}
            delivery.skipped = [news[index] for index in news if index not in position.bad_indices]
        listed, limit = self._stats.skipped, self._plan.batching.max_skipped
        for count, skipped in enumerate(delivery.skipped or (), position.skipped + 1):
            index, error = skipped
            if count > limit:
                add_note(
                    error,
                    f"This is one bad sample more than max_skipped={limit} allows. If the loop "
                    "goes on, it does so without the batch that this sample was in.",
                )
                delivery.fail(error)
                return
            if len(listed) < count - self._skipped_before_resume:
                reason = _reason(error)
                release_frames(error)
                listed.append(skipped)
                text = f"sample {shown(index)} is skipped ({count} of at most {limit}). {reason}"
                warn(text)
        plan = self._plan
        if delivery.outcome == "nothing" and not (plan.ordering.may_leave_out_batch or has_broken):
            remedy = (
                "since no other sample that was tried could serve as filler"
                if plan.batching.fills
                else "or let ranks= make filler with its default uneven="
            )
            error = RuntimeError(
                "every sample of a batch was skipped. Leaving the batch out would put this rank "
                "out of step with the others. Remove or mend the samples "
                f"{shown([index for index, _ in delivery.skipped or ()])}, {remedy}."
            )
            delivery.fail(error)

    def _judge_broken(self, delivery: Delivery, lanes: Lanes) -> None:
        """Every lane that shares a file meets its failure, which counts once."""
        report, skipped, known = delivery.lane, delivery.skipped or [], list(lanes.broken)
        assert report is not None
        found = {at: (name, file) for name, file, at in report.broken if 0 <= at < len(skipped)}
        delivery.lane = report._replace(broken=tuple((*each[:2], -1) for each in report.broken))
        delivery.skipped = [each for at, each in enumerate(skipped) if at not in found]
        for at, file in found.items():
            if file not in known:
                known.append(file)
                (index, error), limit = skipped[at], self._plan.source.max_broken(file[0])
                reason, count = _reason(error), sum(name == file[0] for name, _ in known)
                if count > limit and delivery.error is None:
                    delivery.fail(error)
                    self._stats.broken.append(Skipped(index, RuntimeError(reason)))
                    continue
                release_frames(error)
                self._stats.broken.append(skipped[at])
                text = (
                    f"a file is left out from {index!r} on ({count} of at most {limit}). {reason}"
                )
                warn(text)

    def check_length(self, reported: int, count: int) -> None:
        if count > reported:
            text = (
                f"Length of IterableDataset {self._plan.source.dataset} was reported to be "
                f"{reported}, but {count} samples have been fetched. Correct its __len__; with "
                "workers, check that each reads only its own share."
            )
            self._history.warn_once("length", text)

    def warn_of_empty_rest(self, epoch: int) -> None:
        self._history.warn_once(
            "empty rest",
            f"the loaded state is from the last batch of epoch {epoch}, so this loop gets no "
            f"batch. To begin with the next epoch, call loader.set_epoch({epoch + 1}) first.",
        )


def _reason(error: BaseException) -> str:
    """Its type and its own message, without the traceback that one from a worker shows."""
    is_simple = len(error.args) == 1 and isinstance(error.args[0], str)
    return f"{type(error).__name__}: {str.__str__(error.args[0]) if is_simple else error}"
