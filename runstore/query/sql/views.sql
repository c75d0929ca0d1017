-- The public views. `raw` hides where a row lies: in Parquet, or still in a log.
-- Each reads only `raw`, and no other view, because a query gets only the views that it names.
-- A run's rows depend on that run alone, because a query that names runs reads no others.
-- Casts are tried, so that one forged payload does not fail a view for all runs.

create view runs as from raw.runs;
create view attempts as from raw.attempts;
create view provenance as from raw.provenance;
create view params as from raw.params;
create view summary as from raw.summary;
create view checkpoints as from raw.checkpoints;
create view aliases as from raw.aliases;
create view resumes as from raw.resumes;
create view files as from raw.files;
create view inputs as from raw.inputs;

create view metrics as
select run_id, key, step, value, time, rank, attempt, seq
from raw.metrics
where live;

create view all_metrics as
select run_id, key, step, value, time, rank, attempt, seq, live
from raw.metrics;

create view texts as
select run_id, key, step, try_cast(payload as json) ->> 'text' as text, time, rank, attempt, seq
from raw.values
where live and type = 'text';

-- A small array has its bytes in the event, and is shown like any other array.
create view media as
select
    run_id, key, step,
    if(kind = 'small-array', 'array', kind) as kind,
    if(kind = 'small-array', json_merge_patch(meta, '{"data": null}'), meta) as meta,
    blob, time, rank, attempt, seq
from (
    select
        *,
        try_cast(payload as json) ->> 'kind' as kind,
        try_cast(payload as json) -> 'meta' as meta,
        try_cast(payload as json) ->> 'blob' as blob
    from raw.values
    where live and type = 'media'
);

create view histograms as
select
    run_id, key, step,
    try_cast(meta -> 'edges' as double[]) as edges,
    try_cast(meta -> 'counts' as bigint[]) as counts,
    try_cast(meta -> 'non_finite' as bigint) as non_finite,
    time, rank, attempt, seq
from (
    select *, try_cast(payload as json) -> 'meta' as meta
    from raw.values
    where live and type = 'media'
)
where (try_cast(payload as json) ->> 'kind') = 'histogram';

create view table_rows as
select
    run_id, key, step, number - 1 as number,
    to_json(try(map(try_cast(meta -> 'columns' as varchar[]), try_cast(cells as json[])))) as data,
    time, rank, attempt, seq
from (
    select *, unnest(rows) as cells, generate_subscripts(rows, 1) as number
    from (
        select
            *,
            try_cast(payload as json) -> 'meta' as meta,
            try_cast(meta -> 'rows' as json[]) as rows
        from raw.values
        where live and type = 'media' and (try_cast(payload as json) ->> 'kind') = 'table'
    )
);

create view console as
select
    run_id, time,
    try_cast(payload as json) ->> 'key' as stream,
    try_cast(payload as json) ->> 'level' as level,
    try_cast(payload as json) ->> 'logger' as logger,
    try_cast(payload as json) ->> 'text' as text,
    rank, attempt, seq
from raw.events
where type = 'console';

create view alerts as
select
    run_id, time,
    try_cast(try_cast(payload as json) ->> 'at_step' as bigint) as step,
    try_cast(payload as json) ->> 'title' as title,
    coalesce(try_cast(payload as json) ->> 'text', '') as text,
    rank, attempt, seq
from raw.events
where type = 'alerted';

create view system as
select run_id, time, reading.key, reading.value, tag, rank, attempt
from (
    select
        *,
        try_cast(payload as json) ->> 'label' as tag,
        unnest(map_entries(try((payload::json -> 'values')::map(varchar, double)))) as reading
    from raw.events
    where type = 'system'
);

create view events as
select
    run_id, attempt, rank, seq, time, 'metrics' as type, step,
    json_object(
        'type', 'metrics',
        'time', epoch_us(time),
        'step', step,
        'values', to_json(try(map_from_entries(points)))
    ) as payload
from (
    select run_id, attempt, rank, seq, time, step, list_sort(list((key, value))) as points
    from raw.metrics
    group by all
)
union all
select run_id, attempt, rank, seq, time, type, step, try_cast(payload as json) from raw.values
union all
select run_id, attempt, rank, seq, time, type, step, try_cast(payload as json) from raw.events;
