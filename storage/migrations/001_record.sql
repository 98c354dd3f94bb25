CREATE TABLE store (
    id VARCHAR NOT NULL
);

-- `contract` lists the columns of our tables and views as they were after each migration.
CREATE TABLE migrations (
    version INTEGER NOT NULL,
    contract VARCHAR NOT NULL,
    contract_hash VARCHAR NOT NULL
);

-- Left to choose, DuckDB takes five times as long over a checkpoint, for a larger file.
CREATE TABLE events (
    position BIGINT NOT NULL,
    commit_number BIGINT NOT NULL,
    tenant VARCHAR NOT NULL,
    run_id VARCHAR NOT NULL,
    seq BIGINT NOT NULL,
    at_us BIGINT NOT NULL,
    kind VARCHAR NOT NULL,
    body VARCHAR NOT NULL USING COMPRESSION zstd,
    hash VARCHAR NOT NULL USING COMPRESSION zstd
);

CREATE TABLE commits (
    number BIGINT NOT NULL,
    last_position BIGINT NOT NULL,
    members VARCHAR NOT NULL USING COMPRESSION zstd,
    hash VARCHAR NOT NULL USING COMPRESSION zstd
);

-- With neither `data` nor `parts`, the bytes are in the payload store.
CREATE TABLE payloads (
    position BIGINT NOT NULL,
    key UINTEGER NOT NULL,
    checksum UINTEGER NOT NULL,
    tenant VARCHAR NOT NULL,
    ref VARCHAR NOT NULL USING COMPRESSION zstd,
    size BIGINT NOT NULL,
    data BLOB USING COMPRESSION zstd,
    parts BLOB USING COMPRESSION uncompressed
);

-- `erasure` is the `seq` of the tenant's `store.erased` event, which holds a hash of its rows here.
CREATE TABLE tombstones (
    tenant VARCHAR NOT NULL,
    erasure BIGINT NOT NULL,
    ref VARCHAR NOT NULL USING COMPRESSION zstd
);

-- Events of runs that were dropped for an archive. Their hashes keep every commit checkable.
CREATE TABLE dropped (
    position BIGINT NOT NULL,
    commit_number BIGINT NOT NULL,
    tenant VARCHAR NOT NULL,
    run_id VARCHAR NOT NULL,
    seq BIGINT NOT NULL,
    hash VARCHAR NOT NULL USING COMPRESSION zstd
);
