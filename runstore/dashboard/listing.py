"""The runs table: sorted, filtered and paged here, so that the page gets only what it shows.

A field is `run:COLUMN`, `config:KEY`, or `last:KEY`, `min:KEY` or `max:KEY` of a metric.
"""

from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta

from runstore.dashboard import words
from runstore.dashboard.questions import MAX_RUNS, Question, RunIds
from runstore.dashboard.store import DashboardStore
from runstore.errors import InvalidError, NotFoundError
from runstore.query.cache.summary_views import number_in
from runstore.store import Store

MAX_SWEEP = 2000  # lines in the parallel coordinates
MAX_REPORTS = 50  # of damage
MAX_SUGGESTIONS = 100  # values of a field

_SPELLINGS = {"true": "true", "false": "false", "none": None, "null": None}
_DURATION = "epoch(coalesce(ended_at, now()) - started_at)"
_COLUMNS = {  # as a number and as text
    "name": ("null", "name"),
    "id": ("null", "r.run_id"),
    "project": ("null", "project"),
    "group": ("null", "run_group"),
    "tags": ("null", "array_to_string(tags, ' ')"),
    "status": ("null", "status"),
    "step": ("step", "null"),
    "attempts": ("attempts", "null"),
    "started": ("epoch_us(started_at) / 1000", "null"),
    "duration": (_DURATION, "null"),
}

Fields = Annotated[tuple[str, ...], Meta(max_length=64)]
Filter = tuple[str, Literal["=", "!=", "<", "<=", ">", ">=", "has"], str]


class InProject(Question):
    """A request about one project, or about all."""

    project: str | None = None


class Matching(InProject):
    """A request for the runs that pass a search and filters, with some fields of each."""

    search: words.Words = ""
    filters: Annotated[tuple[Filter, ...], Meta(max_length=32)] = ()
    sort: str = "run:started"
    descending: bool = True
    columns: Fields = ()


class Page(Matching):
    """A request for one page of those runs."""

    offset: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    limit: Annotated[int, Meta(ge=1, le=MAX_RUNS)] = 50


class Chosen(Matching, kw_only=True):
    """A request about the runs that are ticked, whether or not they match."""

    runs: RunIds


class OfField(InProject, kw_only=True):
    """A request about one field."""

    field: str


class Staleness(Question):
    """A request for how old the answers may be. With `renew`, every run is looked at first."""

    renew: bool = False


def runs(store: DashboardStore, page: Page) -> dict[str, Any]:
    """Return a page of the table, and the number of runs that match."""
    table = _select(store, page, page.offset, page.limit)
    store.show([run["run_id"] for run in table["runs"]])
    return table


def chosen(store: Store, asked: Chosen) -> list[dict[str, Any]]:
    """Return those of some runs that exist, and whether each `matches`."""
    return list(_select(store, asked, 0, MAX_RUNS, asked.runs)["runs"])


def suggestions(store: Store, asked: OfField) -> list[str]:
    """Return the commonest values of a field, to suggest them for a filter."""
    sql = _Query(store)
    kind, _, key = asked.field.partition(":")
    if kind == "config":
        texts = "select run_id, coalesce(text, 'null') as text from params"
        texts += f" where key = {sql.bind(key)}"
    else:
        text = "unnest(tags)" if asked.field == "run:tags" else sql.text(asked.field)
        texts = f"select run_id, {text} as text from runs r"
    query = f"""
        select text from ({texts}) join runs using (run_id)
        where text is not null and project = coalesce({sql.bind(asked.project)}, project)
        group by text order by count(*) desc, text limit {MAX_SUGGESTIONS}
    """
    return store.sql(query, sql.params)["text"].to_list()


def sweep(store: Store, matching: Matching) -> dict[str, Any]:
    """Return the runs that match, with only what the parallel coordinates draw."""
    table = _select(store, matching, 0, MAX_SWEEP)
    table["runs"] = [{n: run[n] for n in ("run_id", "name", "cells")} for run in table["runs"]]
    return table


def fields(store: Store, asked: InProject) -> dict[str, Any]:
    """Return the projects, config entries and metrics that there are to sort, filter and show.

    An entry's `values` leave out None. It also `varies` if only some runs have a value for it.
    """
    query = """
        with own as (select run_id, started_at from runs where project = coalesce(?, project))
        select
            (select list({'name': project, 'runs': n} order by project)
             from (select project, count(*) as n from runs group by all)) as projects,
            (select list({'key': key, 'values': n, 'numeric': is_numeric,
                          'varies': n + (given < (select count(*) from own))::int > 1} order by key)
             from (select key, count(distinct text) as n, count(number) = count(text) as is_numeric,
                          count(distinct run_id) filter (text is not null) as given
                   from params semi join own using (run_id) group by all)) as config,
            (select list({'key': key, 'runs': n} order by key)
             from (select key, count(*) as n
                   from summary semi join own using (run_id) group by all)) as metrics,
            (select arg_max(run_id, started_at) from own semi join summary using (run_id)) as newest
    """
    row = store.sql(query, [asked.project]).row(0, named=True)
    newest = row.pop("newest")
    lists = {name: entries or [] for name, entries in row.items()}
    place = {"store": store.path.name, "absent": not store.path.exists() and str(store.path)}
    with suppress(NotFoundError):  # it has just been deleted
        return lists | place | {"objective": newest and objective(store, newest)}
    return lists | place | {"objective": None}


def damage(store: DashboardStore, _: Question) -> dict[str, Any]:
    """Return the damage because of which the answers so far have left something out."""
    reports = store.damage_reports()
    return {"total": len(reports), "reports": reports[:MAX_REPORTS]}


def staleness(store: DashboardStore, asked: Staleness) -> float | None:
    """Return by how many seconds the answers may be out of date, or None if they never are."""
    return store.staleness(renew=asked.renew)


def objective(store: Store, run_id: str) -> dict[str, str] | None:
    """Return a run's objective, if it has one."""
    pair = store.run(run_id).objective
    return {"key": pair[0], "mode": pair[1]} if pair else None


class _Query:
    """Pieces of SQL over `runs r`, with every value from the page as a parameter."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.params: dict[str, Any] = {}

    def bind(self, value: object) -> str:
        """Add a parameter, and return its placeholder."""
        self.params[name := f"p{len(self.params)}"] = value
        return f"${name}"

    def _number(self, field: str) -> str:
        return f"({self._value(field, 0)})::double"

    def text(self, field: str) -> str:
        """Return the SQL of a field as text."""
        return f"({self._value(field, 1)})::varchar"

    def test(self, field: str, operator: str, wanted: str) -> str:
        """Return the SQL of one filter."""
        if operator == "has":
            return f"contains(lower({self.text(field)}), lower({self.bind(wanted)}))"
        if operator == "!=":  # which a run without the field passes
            return f"({self.test(field, '=', wanted)}) is not true"
        if field == "run:tags" and operator == "=":
            return f"list_contains(tags, {self.bind(wanted)})"
        kind, _, key = field.partition(":")
        if kind == "config" and operator == "=" and wanted.lower() in _SPELLINGS:
            texts = f"v.text is not distinct from {self.bind(_SPELLINGS[wanted.lower()])}"
            own = f"v.run_id = r.run_id and v.key = {self.bind(key)}"
            return (
                f"exists (from params v where {own} and ({texts} or v.text = {self.bind(wanted)}))"
            )
        number = number_in(wanted)
        if number is None and self._needs_number(field, operator):
            raise InvalidError(f"{key} is a number, and {wanted!r} is not: write it as in 0.001")
        if number is not None and operator != "=":
            return f"{self._ordinary(field)} {operator} {self.bind(number)}"
        as_text = f"{self.text(field)} {operator} {self.bind(wanted)}"
        if number is None or abs(number) >= 2**53:  # where floats no longer tell integers apart
            return as_text
        return f"({as_text} or {self._number(field)} = {self.bind(number)})"

    def found(self, word: str) -> str:
        """Return the SQL for a word of a search, taken as it is or as a regular expression."""
        labels = "list_concat([r.run_id, name, run_group], tags)"
        test = words.test(self._store, "label", word, self.bind)
        return f"len(list_filter({labels}, lambda label: {test})) > 0"

    def _needs_number(self, field: str, operator: str) -> bool:
        """Say whether comparing a field with text could only give a false answer."""
        kind, _, key = field.partition(":")
        if kind != "config":
            return self._value(field, 1) == "null"
        query = "select count(number), count(text) from params where key = ?"
        numbers, texts = self._store.sql(query, [key]).row(0)
        return bool(numbers and (operator != "=" or numbers == texts))

    def order(self, field: str, descending: bool) -> str:
        """Return the ORDER BY terms for a field: by number, then by text."""
        way = "desc nulls last" if descending else "asc nulls last"
        return f"{self._ordinary(field)} {way}, {self.text(field)} {way}, r.run_id"

    def _ordinary(self, field: str) -> str:
        """Return a field's number, with null for NaN, which DuckDB sorts above all."""
        return f"nullif({self._number(field)}, 'nan')"

    def _value(self, field: str, as_text: int) -> str:
        kind, _, key = field.partition(":")
        if kind == "run" and key in _COLUMNS:
            return _COLUMNS[key][as_text]
        if kind == "config":
            column, view = ("number", "text")[as_text], "params"
        elif kind not in ("last", "min", "max"):
            raise InvalidError(f"there is no field {field!r}")
        elif as_text:
            return "null"
        else:
            column, view = kind, "summary"
        own = f"v.run_id = r.run_id and v.key = {self.bind(key)}"
        return f"select any_value(v.{column}) from {view} v where {own}"


def _select(
    store: Store, asked: Matching, offset: int, limit: int, run_ids: list[str] | None = None
) -> dict[str, Any]:
    """The runs that match, or else those of `run_ids`."""
    sql = _Query(store)
    tests = [f"project = coalesce({sql.bind(asked.project)}, project)"]
    tests += [sql.test(*each) for each in asked.filters]
    matches = " and ".join([*tests, *map(sql.found, asked.search.split())])
    among = f"run_id in ({', '.join(map(sql.bind, run_ids))})" if run_ids else matches
    keys = sql.bind([field.partition(":")[2] for field in asked.columns])
    query = f"""
        with page as (
            select
                run_id, name, project, run_group, tags, status, step, attempts, started_at,
                {_DURATION} as duration, count(*) over () as total,
                {f"({matches}) is true" if run_ids else "true"} as matches,
                row_number() over (order by {sql.order(asked.sort, asked.descending)}) as place
            from runs r where {among}
            order by place limit {limit} offset {offset}
        )
        select
            *,
            (select list({{'key': key, 'number': number, 'text': text}}) from params v
             where v.run_id = page.run_id and list_contains({keys}::varchar[], key)) as config,
            (select list({{'key': key, 'last': last, 'min': min, 'max': max}}) from summary v
             where v.run_id = page.run_id and list_contains({keys}::varchar[], key)) as metrics
        from page order by place
    """
    frame = store.sql(query, sql.params)
    rows = frame.drop("total", "place").to_dicts()
    for row in rows:
        cells = {f"config:{e['key']}": setting(e) for e in row.pop("config") or ()}
        for entry in row.pop("metrics") or ():
            cells |= {f"{kind}:{entry['key']}": entry[kind] for kind in ("last", "min", "max")}
        row["cells"] = [cells.get(field) for field in asked.columns]
    return {"total": frame["total"][0] if rows else 0, "runs": rows}


def setting(entry: dict[str, Any]) -> Any:
    """Return a row of `params` as the page shows it.

    Booleans, ids such as 007 and integers that a float cannot hold stay as they were written.
    """
    number, text = entry["number"], entry["text"]
    if number is None or text in ("true", "false"):
        return text
    return text if text.isdigit() and text != f"{number:.0f}" else number
