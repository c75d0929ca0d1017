-- The public views. Those over `raw` hide where a row lies: in Parquet, or still in a log.

create view runs as from raw.runs;
create view attempts as from raw.attempts;
create view params as from raw.params;
create view summary as from raw.summary;
create view checkpoints as from raw.checkpoints;
create view files as from raw.files;

create view metrics as
select run_id, key, step, value, time, rank, attempt, seq
from raw.metrics
where live;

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
from media
where kind = 'histogram';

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
