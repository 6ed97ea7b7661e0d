"""Turn the results of the calls on a source into the tables and the leading sentences of the report."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from datetime import date
from functools import cached_property
from typing import NamedTuple

from mixclust_db.engine.explain.formatting import format_number, format_percent, join_words, truncate_text
from mixclust_db.report.nouns import Noun
from mixclust_db.report.source_results import Record, SourceResults, has_money_name

# These limits keep the page small and legible (empirical).
MAX_OUTCOME_COUNT = 8
MAX_FLOW_PERIODS = 4
MAX_NAME_LENGTH = 40
MIN_CONCENTRATION = 0.1  # The excess of a share of the total over the share of the members that is worth a sentence.

NEW, OTHER = 0, -1  # In place of a cluster id: an object with no row yet, and any cluster that is not compared.
_STATISTIC_CAPTIONS = {
    "mean": "The mean {outcome} of a segment's {members}.",
    "rate": "The share of a segment's {members} for which {outcome} is true.",
    "mean of totals": "Each {member}'s total {outcome}, averaged over the segment.",
    "mean of values": "Each {member}'s one value of {outcome}, averaged over the segment.",
    "rate of any": "The share of a segment's {members} for which {outcome} is ever true.",
}


class Outcome(NamedTuple):
    """One outcome in all clusters."""

    name: str
    caption: str
    statistic: str
    rows: dict[int, Record]  # By cluster id. A cluster is absent if it has too few values to show.
    overall_mean: float | None

    @property
    def is_rate(self) -> bool:
        return self.statistic.startswith("rate")

    @property
    def is_additive(self) -> bool:
        """Whether a sum over the members evidently has a meaning, which that of their ages has not."""
        return self.is_rate or self.statistic == "mean of totals" or has_money_name(self.name)

    @property
    def has_shares(self) -> bool:
        """Whether the clusters' shares of the total are meaningful, which needs a sum without negative parts."""
        shares = [row["share_of_total"] for row in self.rows.values()]
        return self.is_additive and all(share is not None and share >= 0 for share in shares)

    @property
    def bar_scale(self) -> float:
        """The factor from a value to the percentage of a bar's length. It is 0 if a mean is negative."""
        means = [row["mean"] for row in self.rows.values()]
        longest = max((row["upper"] or row["mean"] for row in self.rows.values()), default=0)
        return 100 / longest if longest > 0 and min(means) >= 0 else 0.0

    def format_value(self, value: float) -> str:
        """Return a mean or the bound of its interval as text."""
        if self.is_rate:
            return f"{100 * value:.2g}%" if 0 < value < 0.095 else format_percent(value)
        return format_number(value)


class Period(NamedTuple):
    """The moves between two consecutive dates."""

    start: date
    end: date
    counts: Counter[tuple[int, int]]  # By the cluster ids at `start` and at `end`, which may be NEW or OTHER.


class Findings:
    """What a source shows about the clusters of one partition. The template reads the public attributes."""

    def __init__(
        self, results: SourceResults, member: Noun, compared_ids: Collection[int], min_shown_count: int
    ) -> None:
        """No statistic summarises fewer than `min_shown_count` members, unless they are a whole cluster."""
        self._results, self._member, self._compared_ids = results, member, compared_ids
        self._clusters = {row["cluster"]: row for row in results.clusters}
        self.member_count: float = sum(row["n"] for row in results.clusters)
        self.min_shown_count = min_shown_count
        self.rules = [row for row in results.rules if row["n"]] if len(results.rules) > 1 else []

    @cached_property
    def outcomes(self) -> list[Outcome]:
        """The first outcomes that have any statistic to show."""
        rows_by_name: dict[str, list[Record]] = defaultdict(list)
        for row in self._results.outcomes:
            rows_by_name[row["outcome"]].append(row)
        outcomes = (self._build_outcome(name, rows) for name, rows in rows_by_name.items())
        return [outcome for outcome in outcomes if outcome.rows][:MAX_OUTCOME_COUNT]

    @cached_property
    def periods(self) -> list[Period]:
        """The last periods, in chronological order."""
        periods: dict[date, Period] = {}
        for row in self._results.transitions:
            period = periods.setdefault(row["to_date"], Period(row["from_date"], row["to_date"], Counter()))
            if row["to_cluster"]:
                period.counts[self._pool_cluster(row["from_cluster"]), self._pool_cluster(row["to_cluster"])] += row[
                    "n"
                ]
        return [periods[end] for end in sorted(periods) if periods[end].counts][-MAX_FLOW_PERIODS:]

    @property
    def main_amount(self) -> Outcome | None:
        """The first outcome that is no rate, and whose total the clusters share."""
        return next((outcome for outcome in self.outcomes if outcome.has_shares and not outcome.is_rate), None)

    @property
    def rule_fidelity(self) -> float:
        """The share of the members that the rules assign to their own cluster."""
        return float(sum(row["n"] * row["precision"] for row in self.rules) / self.member_count)

    @cached_property
    def sentences(self) -> list[str]:
        """The findings about the outcomes and the last period, the most important first."""
        outcome_sentences = [sentence for outcome in self.outcomes[:3] for sentence in self._describe_outcome(outcome)]
        return [*outcome_sentences, *self._describe_moves()]

    @cached_property
    def headline(self) -> str | None:
        """The share of the members that has the largest excess share of `main_amount`, if that is large."""
        if (outcome := self.main_amount) is None:
            return None
        excess = [
            (self._clusters[cluster]["share"], row["share_of_total"], cluster)
            for cluster, row in outcome.rows.items()
            if row["share_of_total"] > self._clusters[cluster]["share"]
        ]
        member_share, total_share = (sum(shares[index] for shares in excess) for index in (0, 1))
        if total_share - member_share < MIN_CONCENTRATION:
            return None
        verb = "bring" if has_money_name(outcome.name) else "account for"
        return (
            f"{format_percent(member_share)} of {self._member.plural} {verb} {format_percent(total_share)} of "
            f"{_format_column_name(outcome.name)}: {self._format_segments([cluster for *_, cluster in excess])}."
        )

    def _pool_cluster(self, cluster: int | None) -> int:
        return NEW if cluster is None else cluster if cluster in self._compared_ids else OTHER

    def _build_outcome(self, name: str, rows: Sequence[Record]) -> Outcome:
        rows = [row for row in rows if row["mean"] is not None]
        shown = {
            row["cluster"]: row
            for row in rows
            if row["n_rows"] >= self.min_shown_count or row["n"] >= self._clusters[row["cluster"]]["n"] * (1 - 1e-9)
        }
        statistic = rows[0]["statistic"] if rows else "mean"
        caption = _STATISTIC_CAPTIONS[statistic].format(
            outcome=name, member=self._member.singular, members=self._member.plural
        )
        overall_mean = None
        if shown and len(shown) == len(rows):  # Otherwise the hidden statistics would follow by subtraction.
            overall_mean = sum(row["n"] * row["mean"] for row in rows) / sum(row["n"] for row in rows)
        else:
            shown = {cluster: {**row, "lift": None, "share_of_total": None} for cluster, row in shown.items()}
        return Outcome(name, caption, statistic, shown, overall_mean)

    def _describe_outcome(self, outcome: Outcome) -> list[str]:
        """Compare the clusters with the highest and the lowest mean, if their intervals do not overlap."""
        rows = sorted((row for row in outcome.rows.values() if row["lower"] is not None), key=lambda row: row["mean"])
        if len(rows) < 2:
            return []
        name = _format_column_name(outcome.name)
        subject = f"The rate of {name}" if outcome.is_rate else f"Mean {name} per {self._member.singular}"
        if max(row["lower"] for row in rows) <= min(row["upper"] for row in rows):
            return [f"{subject} does not differ clearly between the segments."]
        lowest, highest = (
            f"{outcome.format_value(row['mean'])} in {self._format_segments([row['cluster']])}"
            for row in (rows[0], rows[-1])
        )
        return [f"{subject} ranges from {lowest} to {highest}."]

    def _describe_moves(self) -> list[str]:
        """State the share of the members that changed cluster in the last period, and the most frequent change."""
        last_date = self.periods[-1].end if self.periods else None
        rows = [row for row in self._results.transitions if row["to_date"] == last_date and row["from_cluster"]]
        if not rows:
            return []
        moves = [row for row in rows if row["to_cluster"] not in (None, row["from_cluster"])]
        share = sum(row["n"] for row in moves) / sum(row["n"] for row in rows)
        sentence = (
            f"From {format_date(rows[0]['from_date'])} to {format_date(rows[0]['to_date'])}, "
            f"{format_percent(share)} of existing {self._member.plural} changed segment."
        )
        largest = max(moves, key=lambda row: row["n"], default=None)
        if largest and largest["n"] >= self.min_shown_count:
            origin, target = (self._format_segments([largest[key]]) for key in ("from_cluster", "to_cluster"))
            sentence += f" The largest move was of {largest['n']:,} from {origin} to {target}."
        return [sentence]

    def _format_segments(self, cluster_ids: Sequence[int]) -> str:
        """Return text such as "segments 1 and 4", or the clusters' names if they all have one."""
        if len(cluster_ids) > 5:
            return f"{len(cluster_ids)} of the {len(self._clusters)} segments"
        names = [self._clusters[cluster]["name"] for cluster in cluster_ids]
        if all(names):
            return join_words([f"“{truncate_text(name, MAX_NAME_LENGTH)}”" for name in names], "and")
        return ("segments " if len(names) > 1 else "segment ") + join_words([*map(str, cluster_ids)], "and")


def format_date(day: date) -> str:
    """Return `day` as in "9 Dec 2011"."""
    return f"{day.day} {day:%b %Y}"


def _format_column_name(name: str) -> str:
    return truncate_text(name.replace("_", " "), MAX_NAME_LENGTH)
