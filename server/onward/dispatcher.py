"""Keeps every open sequence on a replica, whichever is alive, and routes rows to their sessions."""

import itertools
import time
from collections import Counter

from onward.blame import Blame
from onward.errors import RequestError
from onward.metrics import Metrics
from onward.replica import Replica
from onward.session import Session
from onward.ticket import Rows, Ticket
from onward_protocol.errors import OnwardError, WorkerError
from onward_protocol.requests import Cancel, Progress, Reading, RequestFailure


class Dispatcher:
    def __init__(self, metrics: Metrics) -> None:
        self.sessions: dict[Ticket, Session] = {}
        """Of every open ticket, oldest first."""
        self.sent: dict[int, Ticket] = {}
        self.tenant_loads = Counter[str]()
        self._metrics, self._blame = metrics, Blame()
        self._replica: Replica | None = None
        self._request_ids = itertools.count()

    def open(self, ticket: Ticket, session: Session) -> None:
        self.sessions[ticket], session.tickets[ticket] = session, None
        self.tenant_loads[session.caller.tenant] += 1
        self.send(ticket)

    def close(self, ticket: Ticket) -> None:
        if session := self.sessions.pop(ticket, None):
            del session.tickets[ticket]
            self.tenant_loads[tenant := session.caller.tenant] -= 1
            if not self.tenant_loads[tenant]:
                del self.tenant_loads[tenant]
            self.withdraw(ticket)

    def send(self, ticket: Ticket) -> None:
        """Unless it is there already, or must wait for a replica, its reader or a suspect."""
        session, suspects = self.sessions[ticket], self._blame.suspects
        may_run = ticket is suspects[0] if suspects else not session.paused
        if self._replica and may_run and ticket.request_id is None:
            ticket.request_id, ticket.chunk_start = next(self._request_ids), None
            self.sent[ticket.request_id] = ticket
            submit = ticket.remainder(ticket.request_id, session.caller, session.cache_scope)
            self._replica.send(submit)

    def withdraw(self, ticket: Ticket) -> None:
        """Take it off the replica. If it was a suspect, nobody waits for its trial any longer."""
        if self._replica and ticket.request_id is not None:
            self._replica.send(Cancel(ticket.request_id))
        self._forget(ticket)
        if self._blame.clear(ticket):
            self._send_all()

    def attach(self, replica: Replica) -> None:
        self._replica = replica
        self._send_all()

    def detach(self, cause: OnwardError) -> None:
        """The replica has crashed."""
        self._replica, sent = None, list(self.sent.values())
        for ticket in sent:
            self._forget(ticket)
        running = [ticket for ticket in sent if ticket.chunk_start is not None]
        for guilty in self._blame.crashed(running or sent):
            message = f"this request crashed the model repeatedly while running alone: {cause}"
            self.sessions[guilty].fail(WorkerError(message))

    def fail_all(self, cause: OnwardError) -> None:
        for session in set(self.sessions.values()):
            session.fail(cause)

    def receive(self, message: Progress | Reading | RequestFailure) -> None:
        match message:
            case Progress():
                self._distribute(message)
            case Reading(request_ids, positions):
                for request_id, position in zip(request_ids.tolist(), positions, strict=True):
                    if ticket := self.sent.get(request_id):
                        self._note_reading(ticket, int(position))
            case RequestFailure(request_id, reason, request_at_fault):
                if ticket := self.sent.get(request_id):
                    error = RequestError(reason) if request_at_fault else WorkerError(reason)
                    self.sessions[ticket].fail(error)

    def _distribute(self, step: Progress) -> None:
        output, end = step.output, 0
        tokens = [] if output.tokens is None else output.tokens.tolist()
        for request_id, count, finish in zip(
            step.request_ids.tolist(), step.row_counts.tolist(), step.finish.tolist(), strict=True
        ):
            start, end = end, end + count
            if ticket := self.sent.get(request_id):
                session = self.sessions[ticket]
                ticket.rows += count
                ticket.tokens += tokens[start:end]
                if finish:
                    self._forget(ticket)
                    self.close(ticket)
                elif ticket in self._blame.suspects:
                    self._acquit(ticket)
                session.put(Rows(ticket, output, range(start, end), finish))

    def _acquit(self, suspect: Ticket) -> None:
        """It has got further. It makes way for the next suspect, or else everyone joins it."""
        if len(self._blame.suspects) > 1:
            self.withdraw(suspect)
        else:
            self._blame.clear(suspect)
            self._send_all()

    def _note_reading(self, ticket: Ticket, position: int) -> None:
        ticket.chunk_start = position
        if ticket.cached_tokens is None:
            ticket.cached_tokens = position
            self._metrics.queue_time.observe(time.monotonic() - ticket.created)

    def _forget(self, ticket: Ticket) -> None:
        if ticket.request_id is not None:
            del self.sent[ticket.request_id]
            ticket.request_id = None

    def _send_all(self) -> None:
        for ticket in self._blame.suspects[:1] or self.sessions:
            self.send(ticket)
