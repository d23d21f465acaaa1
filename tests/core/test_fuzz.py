"""Fuzz tests: each parser accepts valid input, and parses a mutation or raises its own error.

For a longer search: FUZZ=100 pytest tests/core/test_fuzz.py
"""

import asyncio
import base64
import io
import json
import os
import random
import tomllib
from contextlib import suppress
from datetime import datetime, timedelta
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import tomli_w
from fastapi import HTTPException

from skerry import data
from skerry.client.connection import HubConnection
from skerry.client.profile import Invite
from skerry.config import Job
from skerry.config.reader_options import ReaderOptions
from skerry.data.table import TIME_COLUMN, TableSchema
from skerry.errors import SkerryError
from skerry.federation.secure_aggregation import (
    PairwiseMasker,
    derive_public_key,
    generate_private_key,
    get_reply_layout,
)
from skerry.guest import exchange
from skerry.hub import replies, tls
from skerry.hub.task_queue import PendingTask
from skerry.pipeline import job_resolution
from skerry.protocol.jobs import NodeDescription, parse_remote_job
from skerry.protocol.messages import MaskedReplyHeader, NodeTask
from skerry.protocol.models import ARROW_MEDIA_TYPE
from skerry.sandbox import UserCodeError
from skerry.sandbox.process import Sandbox
from skerry.serving import arrow, codecs
from skerry.serving.limits import ServingLimits
from skerry.storage.serialization import pack_state, unpack_state

EDGE_CASE_STRINGS = [
    *("", " ", "-", "0", "-1", "1e999", "nan", "inf", "9" * 30, "1,5", "٣", "²", "é", "\0", "\n"),
    *('"', ",", ";", "\t", ":", "=", "[", "{", "(", "*", "^a$", "%Y", "../x", "x" * 300, "24:00"),
    *("0001-01-01T00:00+05:00", "9999-12-31T23:59-05:00", "2023-02-29", "999999999y", "1s", "a:b"),
]
EDGE_CASE_VALUES = [
    *EDGE_CASE_STRINGS,
    0,
    -1,
    2**31,
    2**64,
    0.5,
    1e308,
    True,
    [],
    [[]],
    [1],
    [""],
    {},
    {"a": 1},
    {"": ""},
]
TABLES = [
    "time,temp,wd,site\n" + "".join(f"2024-01-{d:02} 06:00,{d}.5,NW,a\n" for d in range(9, 16)),
    "Title\n\nDato;Tid;Temp\n;;°C\n" + "".join(f"{d}.01.2024;24:00;1,{d}\n" for d in range(9, 16)),
    "# YYYY MM DD HH  T\n" + "".join(f"2024 01 {d:02} 01  -999\n" for d in range(9, 16)),
    "date,parameter,value,unit\n"
    + "".join(f"2024-01-{d}T00:00Z,{p},{d},ppb\n" for d in (11, 12, 13) for p in ("o3", "no2")),
    "Year\tJan\tFeb\tMar\tApr\tMay\tJun\tJul\tAug\tSep\tOct\tNov\tDec\n"
    + "".join(f"{y}" + "\t1.5" * 12 + "\n" for y in (2020, 2021)),
    '"When","Rain (mm)"\r\n' + "".join(f'"Jan {d}, 2024 1:30 PM","T"\r\n' for d in range(9, 16)),
]
TABLE_ROW_COUNTS = [7, 7, 7, 3, 24, 7]


def iterate_rngs(count):
    """Yield `count` seeded generators, and print the last seed if the test fails."""
    for seed in range(int(count * float(os.environ.get("FUZZ", 1)))):
        try:
            yield random.Random(seed)
        except GeneratorExit:
            print("The last seed was", seed)
            raise


def mutate_bytes(original, rng):
    mutated = bytearray(original)
    for _ in range(rng.choice([1, 1, 2, 5])):
        start, length = rng.randrange(len(mutated) + 1), rng.choice([0, 1, 1, 2, 4, 8, 40, 999])
        old = mutated[start : start + length]
        same_length = bytes([rng.choice([0, 0x7F, 0xFF, 0x39, rng.randrange(256)])]) * len(old)
        mutated[start : start + length] = rng.choice(
            [b"", old * 2, same_length, rng.choice(EDGE_CASE_STRINGS).encode()]
        )
    return bytes(mutated)


def mutate_json(value, rng):
    """Return a copy of `value` with one element replaced by an edge case."""
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        value = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate_json(value[key], rng)
        return value
    return rng.choice(EDGE_CASE_VALUES)


def mutate_json_or_bytes(value, rng):
    original = json.dumps(value).encode()
    return (
        mutate_bytes(original, rng)
        if rng.random() < 0.3
        else json.dumps(mutate_json(value, rng)).encode()
    )


def read_text_dataset(text, directory, **settings):
    (directory / "a.csv").write_bytes(text)
    return data.read_dataset(
        directory / "a.csv", Job.of(**settings), timed=not settings.get("task")
    )


def test_the_table_reader_accepts_valid_files_and_handles_mutations(tmp_path):
    for text, row_count in zip(TABLES, TABLE_ROW_COUNTS, strict=True):
        assert read_text_dataset(text.encode(), tmp_path).tables["a"].frame.height == row_count
    for rng in iterate_rngs(30):
        with suppress(SkerryError):
            text = mutate_bytes(rng.choice(TABLES).encode(), rng)
            read_text_dataset(text, tmp_path, task=rng.choice([None, "regress"]))


def test_dates_and_numbers_are_parsed_correctly_or_rejected(tmp_path):
    date_formats = [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d.%m.%Y",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d %b %Y",
        "%d-%b-%y",
    ]
    date_formats += ["%B %d %Y", "%Y%m%d", "%d-%m-%Y", "%m/%d/%y", "%a %d %B %Y"]
    time_formats = [" %H:%M", " %H:%M:%S", " %I:%M %p", " %H:%M:%S.%f", " %H%M"]
    separators = [
        ("", "."),
        ("", ","),
        (",", "."),
        (".", ","),
        (" ", ","),
        ("'", "."),
        ("\xa0", ","),
    ]
    accepted_count = 0
    for rng in iterate_rngs(30):
        start = datetime(rng.randint(1975, 2040), 1, 1) + timedelta(hours=rng.randrange(8760))
        step = timedelta(hours=rng.choice([1, 6, 24, 168]))
        times = [start + n * step for n in range(rng.choice([3, 30]))]
        scale, digits = 10 ** rng.randint(0, 6), rng.randint(0, 4)
        values = [round(rng.uniform(1, 2) * scale * rng.choice([1, -1]), digits) for _ in times]
        time_format = rng.choice(date_formats) + rng.choice(time_formats)
        translation = dict(zip(",.", rng.choice(separators), strict=True))
        cells = (f"{value:,.{digits}f}".translate(str.maketrans(translation)) for value in values)
        text = "".join(f"{t:{time_format}};{cell}\n" for t, cell in zip(times, cells, strict=True))
        with suppress(SkerryError):
            frame = read_text_dataset(f"time;level\n{text}".encode(), tmp_path).tables["a"].frame
            assert (frame[TIME_COLUMN].to_list(), frame["level"].to_list()) == (times, values), text
            accepted_count += 1
    assert accepted_count > 15


def test_job_parsing_accepts_valid_settings_and_handles_mutations(tmp_path):
    excluded = ("model", "data", "out", "has_default_inputs")
    names = [name for name in Job.model_fields if name not in excluded]
    base = {"target": "temp", "horizon": "2h", "model": "linear"}
    column_types = {"temp": "number", "wd": "direction"}
    schemas = {"a": TableSchema(column_types=column_types, units={}, frequency="1h")}
    job_resolution.validate_job(parse_remote_job(base))
    assert job_resolution.resolve_job(Job.of(**base), schemas).inputs == ("wd",)
    for rng in iterate_rngs(400):
        settings = base | {rng.choice(names): rng.choice(EDGE_CASE_VALUES)}
        text = tomli_w.dumps(settings).encode()
        (tmp_path / "job.toml").write_bytes(mutate_bytes(text, rng) if rng.random() < 0.2 else text)
        with suppress(SkerryError):
            job = Job.read(tmp_path / "job.toml")
            assert Job.of(**tomllib.loads(job.to_toml())) == Job.of(**dict(job))
            job_resolution.validate_job(parse_remote_job(settings))
            job_resolution.resolve_job(job, schemas)


def test_reader_options_accept_valid_values_and_handle_edge_cases(tmp_path):
    options = {"time": "time", "ignore": "wd", "rename": {"temp": "level"}, "site": "site"}
    table = read_text_dataset(TABLES[0].encode(), tmp_path, **options).tables["a"]
    assert table.column_types == {"level": "number"}
    assert table.frame["level"].to_list() == [day + 0.5 for day in range(9, 16)]
    for rng in iterate_rngs(60):
        with suppress(SkerryError):
            setting = {rng.choice(list(ReaderOptions.model_fields)): rng.choice(EDGE_CASE_VALUES)}
            read_text_dataset(rng.choice(TABLES).encode(), tmp_path, **setting)


def test_state_unpacking_accepts_valid_bytes_and_handles_mutations():
    original = pack_state(
        {"a": [np.ones((2, 0)), {"b": np.arange(3)}], "c": np.array(True), "d": "é"}
    )
    assert unpack_state(original)["a"][1]["b"].tolist() == [0, 1, 2]
    end = 8 + int.from_bytes(original[:8], "little")
    for rng in iterate_rngs(2000):
        header_bytes = mutate_json_or_bytes(json.loads(original[8:end]), rng)
        with_new_header = len(header_bytes).to_bytes(8, "little") + header_bytes + original[end:]
        with suppress(ValueError):
            assert isinstance(
                unpack_state(rng.choice([mutate_bytes(original, rng), with_new_header])), dict
            )


def test_invite_parsing_accepts_a_valid_invite_and_handles_mutations(tmp_path):
    tls.issue_certificate(tmp_path, ["localhost"])
    authority = (tmp_path / "ca.pem").read_text()
    invite = Invite(
        url="https://[::1]:8443/a", authority=authority, name="a", role="owner", token="t"
    )
    parsed = Invite.from_string(invite.to_string())
    assert parsed == invite
    HubConnection(parsed).close()
    for rng in iterate_rngs(300):
        fields = invite.model_dump()
        fields["url"] = mutate_bytes(invite.url.encode(), rng).decode(errors="ignore")
        body = rng.choice(
            [json.dumps(fields).encode(), mutate_json_or_bytes(invite.model_dump(), rng)]
        )
        texts = [
            b"skerry1_" + base64.urlsafe_b64encode(body),
            mutate_bytes(invite.to_string().encode(), rng),
        ]
        with suppress(SkerryError):
            HubConnection(Invite.from_string(rng.choice(texts).decode(errors="replace"))).close()


def test_the_hub_accepts_valid_replies_and_handles_mutations():
    async def receive_body(kind, body):
        async def iterate_chunks():
            yield body

        pending = PendingTask(NodeTask(run="0" * 12, kind=kind), b"", {"a"})
        await replies.receive_reply(pending, "a", replies.BodyReader(iterate_chunks()))
        if kind == "describe":
            return pending.replies["a"]["description"]
        return pending.total and pending.total.compute_total()

    reply, key = (
        {"w": np.ones(3, np.float32), "n": np.arange(4).reshape(2, 2)},
        generate_private_key(),
    )
    masked = b"".join(
        PairwiseMasker("a", key, {"a": derive_public_key(key)}).mask_reply(reply, ("a",), b"")
    )
    header = MaskedReplyHeader(layout=get_reply_layout(reply))
    assert asyncio.run(receive_body("sum", header.to_framed_bytes() + masked))["n"].sum() == 6
    schema = TableSchema(column_types={"a": "number"}, units={}, frequency=None)
    description = pack_state({"description": NodeDescription(schema=schema, min_owners=3)})
    assert asyncio.run(receive_body("describe", description)).schema.column_types == {"a": "number"}
    for rng in iterate_rngs(400):
        header_bytes = mutate_json_or_bytes(header.model_dump(mode="json"), rng)
        kind, body = rng.choice(
            [
                ("sum", len(header_bytes).to_bytes(4, "little") + header_bytes + masked),
                ("sum", mutate_bytes(header.to_framed_bytes() + masked, rng)),
                ("describe", mutate_bytes(description, rng)),
            ]
        )
        with suppress(ValueError, SkerryError):
            asyncio.run(receive_body(kind, body))


def test_a_sandbox_accepts_a_valid_reply_and_handles_mutations():
    exchange.write_message(stream := io.BytesIO(), {"value": 1}, {"y": np.ones((2, 1), np.float32)})
    header_bytes, _, arrays = stream.getvalue().partition(b"\n")

    def validate_layout(layout):
        if exchange.count_layout_bytes(layout) > 1000:
            raise UserCodeError("sent too much")

    sandbox = Sandbox.__new__(Sandbox)
    sandbox._limits, sandbox._seen, sandbox._handle_failure, sandbox._has_unread_output = (
        Job(),
        0,
        UserCodeError,
        lambda: False,
    )
    sandbox._process = SimpleNamespace(stdin=io.BytesIO(), stdout=io.BytesIO(stream.getvalue()))
    value, reply_arrays = sandbox.send_request({}, {}, validate_layout)
    assert (value, reply_arrays["y"].tolist()) == (1, [[1], [1]])
    for rng in iterate_rngs(1000):
        reply_stream = io.BytesIO(
            mutate_json_or_bytes(json.loads(header_bytes), rng) + b"\n" + arrays
        )
        sandbox._process = SimpleNamespace(stdin=io.BytesIO(), stdout=reply_stream)
        with suppress(UserCodeError):
            assert all(
                array.nbytes <= 1000
                for array in sandbox.send_request({}, {}, validate_layout)[1].values()
            )


def test_request_decoding_accepts_valid_bodies_and_handles_mutations():
    frame = pl.read_csv(TABLES[0].encode(), try_parse_dates=True).cast({"wd": pl.Categorical})
    streams = [frame.write_ipc_stream(None, compression=c) for c in ("uncompressed", "zstd")]
    bodies = [(stream.getvalue(), ARROW_MEDIA_TYPE) for stream in (*streams, frame.write_ipc(None))]
    bodies += [
        (frame.write_json().encode(), codecs.JSON_MEDIA_TYPE),
        (TABLES[0].encode(), codecs.CSV_MEDIA_TYPE),
    ]
    for body, media_type in bodies:
        decoded = codecs.decode_rows(body, media_type, Job(), {"temp": "number"}, ServingLimits())
        rows = decoded if isinstance(decoded, pl.DataFrame) else decoded.frame
        assert rows["temp"].cast(pl.Float64).to_list() == frame["temp"].to_list(), media_type
    for rng in iterate_rngs(300):
        original, media_type = rng.choice(bodies)
        with suppress(SkerryError, HTTPException):
            codecs.decode_rows(
                mutate_bytes(original, rng), media_type, Job(), {"temp": "number"}, ServingLimits()
            )


def test_a_small_arrow_body_cannot_unpack_to_a_large_one():
    def decode_column(column, transform=bytes):
        body = pl.DataFrame({"x": column}).write_ipc_stream(None, compression="zstd").getvalue()
        return codecs.decode_rows(
            transform(body), ARROW_MEDIA_TYPE, Job(), {}, ServingLimits(max_body_mb=0.01)
        )

    zstd = b"\x28\xb5"
    stated, overstated = (n.to_bytes(8, "little") + zstd for n in (160_000, 2**40))
    with pytest.raises(HTTPException, match="once unpacked"):
        decode_column(np.zeros(20_000), lambda body: body.replace(stated, overstated))
    for dtype in pl.String, pl.Categorical:
        with pytest.raises(SkerryError, match="a cell of over"):
            arrow.read_arrow_table(
                pl.Series("x", ["x" * 2000], dtype).to_frame().write_ipc(None).getvalue(),
                10**6,
                max,
            )
