"""Model sharing between members, with quotas and usage metering."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from fastapi import HTTPException

from skerry.errors import format_suggestion
from skerry.hub.database import ConflictError, HubDatabase
from skerry.hub.orm_models import MemberRow, ShareRow, UsageRow
from skerry.hub.registry import ModelRegistry, RegistryEntry
from skerry.protocol.models import ShareRequest, UsageRecord
from skerry.serving.api import PredictionCall
from skerry.serving.limits import create_rate_limit_error
from skerry.storage.checkpoints import CheckpointStorageError

log = logging.getLogger(__name__)

_SAVE_DELAY_SECONDS = 1  # bounds the usage that a crash can lose


class SharingService:
    def __init__(self, database: HubDatabase, registry: ModelRegistry) -> None:
        self._database, self._registry = database, registry
        self._usage_lock, self._save_lock = threading.Lock(), threading.Lock()
        self.shares = {(row.name, row.member): row for row in database.list_rows(ShareRow)}
        rows = database.list_rows(UsageRow)
        self._usage = {
            (row.month, row.name, row.member, row.price): (row.calls, row.rows) for row in rows
        }
        self._call_counts: Counter[tuple[str, ...]] = Counter()
        """Call counts by (month, model, member), including calls in progress."""
        for key, (calls, _) in self._usage.items():
            self._call_counts[key[:3]] += calls
        self._unsaved_keys: set[tuple[str, str, str, str]] = set()

    def grant_share(
        self, owner: MemberRow, name: str, member: str, share_request: ShareRequest
    ) -> list[str]:
        """Record `owner`'s consent to share the model `name`, and return the pending owners.

        A different quota or price discards the earlier consents.
        """
        entry = self._registry.get_owned_entry(owner, name)
        if (member_id := self._find_member_id(member)) is None:
            raise ConflictError(
                f"This hub has no member {member!r}.{format_suggestion(member, entry.run.owners)}"
            )
        quota, price = share_request.quota, f"{abs(share_request.price).normalize():f}"
        with self._save_lock:
            previous = self.shares.get((name, member_id))
            previously_agreed = (
                previous.agreed
                if previous and (previous.quota, previous.price) == (quota, price)
                else []
            )
            agreed = sorted({*previously_agreed, owner.id})
            row = ShareRow(name=name, member=member_id, quota=quota, price=price, agreed=agreed)
            subject = f"{name} with {member}: {quota} calls a month at {price}"
            self.shares[name, member_id] = self._database.upsert_row(
                row, owner.name, "shared", subject
            )
        return entry.list_pending_owners(agreed)

    def revoke_share(self, owner: MemberRow, name: str, member: str) -> None:
        with self._save_lock:
            member_ids = {row.name: row.id for row in self._database.list_members()}
            row = self.shares.get((name, member_ids.get(member, member)))
            if not row or owner.id not in row.agreed:
                raise HTTPException(404, f"You have not shared {name} with {member}.")
            agreed, subject = (
                [owner_id for owner_id in row.agreed if owner_id != owner.id],
                f"{name} {member}",
            )
            self.shares[name, row.member] = self._database.upsert_row(
                row, owner.name, "unshared", subject, agreed=agreed
            )

    def find_active_share(self, entry: RegistryEntry, member: MemberRow) -> ShareRow | None:
        """Return `member`'s share if `entry` is current and all its owners have consented."""
        row = self.shares.get((entry.row.name, member.id))
        current = entry is self._registry.get_current_entry(entry.row.name)
        return row if row and current and not entry.list_pending_owners(row.agreed) else None

    def has_access(self, entry: RegistryEntry, member: MemberRow) -> bool:
        return entry.is_managed_by(member) or bool(self.find_active_share(entry, member))

    @contextmanager
    def meter_call(
        self, entry: RegistryEntry, member: MemberRow, call: PredictionCall
    ) -> Iterator[None]:
        """Enforce `member`'s quota, and record `call` as usage only if it succeeds."""
        now, share = (
            datetime.now(UTC),
            None if entry.is_managed_by(member) else self.find_active_share(entry, member),
        )
        key = (f"{now:%Y-%m}", entry.row.name, member.id, share.price if share else "0")
        with self._usage_lock:
            if share and self._call_counts[key[:3]] >= share.quota:
                month_start = datetime(now.year, now.month, 1, tzinfo=UTC)
                until_reset = (month_start + timedelta(days=32)).replace(day=1) - now
                reason = f"Your quota of {share.quota:,} calls for {key[0]} is used up."
                raise create_rate_limit_error(reason, until_reset.total_seconds())
            self._call_counts[key[:3]] += 1
        try:
            yield
        except BaseException:
            with self._usage_lock:
                self._call_counts[key[:3]] -= 1
            raise
        with self._usage_lock:
            calls, rows = self._usage.get(key, (0, 0))
            self._usage[key] = calls + 1, rows + call.row_count
            if not self._unsaved_keys:
                self._schedule_save()
            self._unsaved_keys.add(key)

    def list_usage(self, member: MemberRow, month: str | None = None) -> list[UsageRecord]:
        """Return the usage by `member`, and all usage of the models that it manages."""
        managed_names = {
            entry.row.name
            for entry in self._registry.iterate_entries()
            if entry.is_managed_by(member)
        }
        with self._usage_lock:
            usage = sorted(self._usage.items())
        return [
            UsageRecord(
                month=usage_month,
                model=name,
                member=self._database.format_member(member_id),
                calls=calls,
                rows=rows,
                price=Decimal(price),
                amount=calls * Decimal(price),
            )
            for (usage_month, name, member_id, price), (calls, rows) in usage
            if month in (None, usage_month) and (member_id == member.id or name in managed_names)
        ]

    def save(self) -> None:
        with self._save_lock:
            with self._usage_lock:
                changed, self._unsaved_keys = (
                    {key: self._usage[key] for key in self._unsaved_keys},
                    set(),
                )
            try:
                self._database.upsert_rows(
                    UsageRow(
                        month=month,
                        name=name,
                        member=member_id,
                        price=price,
                        calls=calls,
                        rows=rows,
                    )
                    for (month, name, member_id, price), (calls, rows) in changed.items()
                )
            except CheckpointStorageError as error:
                log.warning("Usage will be saved later: %s", error)
                with self._usage_lock:
                    self._unsaved_keys |= changed.keys()
                    self._schedule_save()

    def _find_member_id(self, name: str) -> str | None:
        members = self._database.list_rows(MemberRow, name=name)
        return next((member.id for member in members if member.standing != "revoked"), None)

    def _schedule_save(self) -> None:
        timer = threading.Timer(_SAVE_DELAY_SECONDS, self.save)
        timer.daemon = True
        timer.start()
