-- Version 1 of the accounting tables. Times are seconds and sizes are bytes.
CREATE TABLE pbs_schema (version integer NOT NULL);
INSERT INTO pbs_schema VALUES (1);

CREATE SEQUENCE pbs_serial;

CREATE TABLE pbs_attempts (
    serial bigint NOT NULL,
    uid uuid NOT NULL,
    number bigint NOT NULL,
    server text NOT NULL,
    element bigint,
    attempt bigint NOT NULL,
    owner text NOT NULL,
    guest_of text,
    group_name text NOT NULL,
    submit_host text,
    job_name text NOT NULL,
    queue text,
    account text,
    project text,
    nodes bigint NOT NULL,
    cores bigint NOT NULL,
    gpus bigint NOT NULL,
    requested_memory bigint,
    requested_walltime bigint,
    created_at timestamptz NOT NULL,
    eligible_at timestamptz,
    started_at timestamptz,
    ended_at timestamptz NOT NULL,
    exec_host text,
    options jsonb NOT NULL,
    reason text NOT NULL,
    comment text NOT NULL,
    exit_status integer,
    requeued boolean NOT NULL,
    authority smallint NOT NULL
);
CREATE UNIQUE INDEX ON pbs_attempts (uid, coalesce(element, -1), attempt);
CREATE INDEX ON pbs_attempts (ended_at, serial);
CREATE INDEX ON pbs_attempts (number);

CREATE TABLE pbs_shares (
    uid uuid,
    attempt bigint,
    position integer,
    node text NOT NULL,
    walltime bigint NOT NULL,
    cpu_time bigint NOT NULL,
    peak_memory bigint NOT NULL,
    bytes_read bigint NOT NULL,
    bytes_written bigint NOT NULL,
    PRIMARY KEY (uid, attempt, position)
);

CREATE VIEW pbs_records AS
SELECT a.*, used.*
FROM pbs_attempts a,
    LATERAL (
        SELECT
            coalesce(max(walltime) FILTER (WHERE position = 0), 0) AS walltime,
            coalesce(sum(cpu_time), 0) AS cpu_time,
            coalesce(sum(peak_memory), 0) AS peak_memory,
            coalesce(sum(bytes_read), 0) AS bytes_read,
            coalesce(sum(bytes_written), 0) AS bytes_written
        FROM pbs_shares s
        WHERE (s.uid, s.attempt) = (a.uid, a.attempt)
    ) used
-- An operator may have died between recording a cancellation and committing it, and the job run on.
WHERE a.attempt > 0 OR NOT EXISTS (
    SELECT FROM pbs_attempts later
    WHERE (later.uid, coalesce(later.element, -1)) = (a.uid, coalesce(a.element, -1))
        AND later.started_at > a.ended_at
);
