-- The public views. `raw` hides where a row lies: in Parquet, or still in a log.
-- Each reads only `raw`, and no other view, because a query gets only the views that it names.

create view runs as from raw.runs;
create view attempts as from raw.attempts;
create view provenance as from raw.provenance;
create view params as from raw.params;
create view summary as from raw.summary;
create view checkpoints as from raw.checkpoints;
create view files as from raw.files;

create view metrics as
select run_id, key, step, value, time, rank, attempt, seq
from raw.metrics
where live;

create view all_metrics as
select run_id, key, step, value, time, rank, attempt, seq, live
from raw.metrics;

create view texts as
select run_id, key, step, payload::json ->> 'text' as text, time, rank, attempt, seq
from raw.values
where live and type = 'text';

create view media as
select
    run_id, key, step,
    payload::json ->> 'kind' as kind,
    payload::json -> 'meta' as meta,
    payload::json ->> 'blob' as blob,
    time, rank, attempt, seq
from raw.values
where live and type = 'media';

create view histograms as
select
    run_id, key, step,
    (meta -> 'edges')::double[] as edges,
    (meta -> 'counts')::bigint[] as counts,
    (meta -> 'non_finite')::bigint as non_finite,
    time, rank, attempt, seq
from (select *, payload::json -> 'meta' as meta from raw.values where live and type = 'media')
where (payload::json ->> 'kind') = 'histogram';

create view table_rows as
select
    run_id, key, step, number - 1 as number,
    to_json(map((meta -> 'columns')::varchar[], cells::json[])) as data,
    time, rank, attempt, seq
from (
    select *, unnest(rows) as cells, generate_subscripts(rows, 1) as number
    from (
        select *, payload::json -> 'meta' as meta, (meta -> 'rows')::json[] as rows
        from raw.values
        where live and type = 'media' and (payload::json ->> 'kind') = 'table'
    )
);

create view console as
select
    run_id, time,
    payload::json ->> 'key' as stream,
    payload::json ->> 'level' as level,
    payload::json ->> 'logger' as logger,
    payload::json ->> 'text' as text,
    rank, attempt, seq
from raw.events
where type = 'console';

create view system as
select run_id, time, reading.key, reading.value, tag, rank, attempt
from (
    select
        *,
        payload::json ->> 'label' as tag,
        unnest(map_entries((payload::json -> 'values')::map(varchar, double))) as reading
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
        'values', to_json(map_from_entries(list_sort(list((key, value)))))
    ) as payload
from raw.metrics
group by run_id, attempt, rank, seq, time, step
union all
select run_id, attempt, rank, seq, time, type, step, payload::json from raw.values
union all
select run_id, attempt, rank, seq, time, type, step, payload::json from raw.events;
